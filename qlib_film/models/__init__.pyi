from .blend import Blend
from .factor import RSAPDFM, FactorVAE, PlainGRU
from .fusion import FusionRanker
from .regime import RegimeFiLM
from .rolling import Rolling

__all__ = ["RSAPDFM", "Blend", "FactorVAE", "FusionRanker", "PlainGRU", "RegimeFiLM", "Rolling"]
