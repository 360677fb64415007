"""Statistics over tables that never leave their clients."""
