"""Building a runtime's image or virtual environment from its recipe.

Start with `build.py`. `lock.py` pins the packages, `contents.py` lays out an image's files, and `builders.py` calls
podman, Docker or buildah.
"""
