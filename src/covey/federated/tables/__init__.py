"""Reading each site's table, and agreeing on its columns and classes. pandas is imported on first use."""
