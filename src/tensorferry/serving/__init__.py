"""A client for TensorFlow Serving, with no TensorFlow installed."""

from tensorferry.serving import aio
from tensorferry.serving.blocking import Client, connect
from tensorferry.serving.messages import ModelStatus, Prediction, Signature, TensorInfo

__all__ = ["Client", "ModelStatus", "Prediction", "Signature", "TensorInfo", "aio", "connect"]
