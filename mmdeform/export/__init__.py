"""Export a model, with its preprocessing and postprocessing, as one ONNX file."""
