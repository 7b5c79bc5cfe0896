"""File output, paths and process-level helpers. This package imports no OpenMMLab package."""
