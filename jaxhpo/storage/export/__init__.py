"""Export of a fitted model as one ONNX graph, from raw columns to the final answer.

Trees branch on the last bit of a feature, so each module rounds to float32 where the saved model
does. The modules import `onnx`, which is an optional extra.
"""
