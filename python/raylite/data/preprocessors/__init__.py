"""Scalers, encoders and other steps that prepare columns for a model."""

from raylite.data.preprocessors.chain import Chain
from raylite.data.preprocessors.concatenator import Concatenator
from raylite.data.preprocessors.encoder import (
    Categorizer,
    LabelEncoder,
    MultiHotEncoder,
    OneHotEncoder,
    OrdinalEncoder,
)
from raylite.data.preprocessors.imputer import SimpleImputer
from raylite.data.preprocessors.normalizer import Normalizer
from raylite.data.preprocessors.scaler import (
    MaxAbsScaler,
    MinMaxScaler,
    RobustScaler,
    StandardScaler,
)

__all__ = [
    "Categorizer",
    "Chain",
    "Concatenator",
    "LabelEncoder",
    "MaxAbsScaler",
    "MinMaxScaler",
    "MultiHotEncoder",
    "Normalizer",
    "OneHotEncoder",
    "OrdinalEncoder",
    "RobustScaler",
    "SimpleImputer",
    "StandardScaler",
]
