"""Running a job's programs in a Python environment or a container.

Start with `execution_environment.py`. `conventions/` has the variables of Vertex AI, SageMaker and PyTorch.
"""
