"""ESN and MUC as Avalanche strategies: learn new classes or domains without keeping old images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Imported on first use, because torch and Avalanche take seconds to import and `esn-muc --help` needs neither.
_LAZY_IMPORTS = {
    "ESN": "esn.strategy",
    "ESNModel": "esn.model",
    "ESNPlus": "esn.plus",
    "ESNDERModel": "esn.branches",
    "ESNVPTModel": "esn.branches",
    "AdapterPlugin": "esn.plugins.adapters",
    "EnergyAnchorPlugin": "esn.plugins.anchor",
    "TemperaturePoolPlugin": "esn.plugins.temperature",
    "RidgePlugin": "esn.plugins.ridge",
    "TokenCache": "data.token_cache",
    "MUCLwF": "muc.strategy",
    "MUCMAS": "muc.strategy",
    "MUCModel": "muc.model",
    "MUCPlus": "muc.strategy",
    "ExemplarPlugin": "muc.plugins.exemplars",
    "GaussianPlugin": "muc.plugins.gaussians",
    "OneStagePlugin": "muc.plugins.one_stage",
    "RehearsalPlugin": "muc.plugins.rehearsal",
    "SideClassifierPlugin": "muc.plugins.side_classifiers",
    "SideLwFPlugin": "muc.plugins.lwf",
    "SideMASPlugin": "muc.plugins.mas",
    "AccuracyMatrix": "training.metrics",
    "StageAccuracy": "training.metrics",
    "incremental_metrics": "training.metrics",
    "WandBLogger": "evaluation.loggers",
    "Preprocessing": "data.preprocessing",
    "read_image": "data.images",
    "write_predictions": "evaluation.prediction",
    "edit_run": "runs.editing",
    "evaluate_run": "runs.evaluation",
    "run_training": "runs.runner",
    "RunConfig": "runs.config",
    "export_model": "serialization.onnx_export",
    "load_model": "serialization.saved_models",
    "save_model": "serialization.saved_models",
}
__all__ = list(_LAZY_IMPORTS)

if TYPE_CHECKING:
    from avalanche_esn_muc.data.images import read_image as read_image
    from avalanche_esn_muc.data.preprocessing import Preprocessing as Preprocessing
    from avalanche_esn_muc.data.token_cache import TokenCache as TokenCache
    from avalanche_esn_muc.esn.branches import ESNDERModel as ESNDERModel
    from avalanche_esn_muc.esn.branches import ESNVPTModel as ESNVPTModel
    from avalanche_esn_muc.esn.model import ESNModel as ESNModel
    from avalanche_esn_muc.esn.plugins.adapters import AdapterPlugin as AdapterPlugin
    from avalanche_esn_muc.esn.plugins.anchor import EnergyAnchorPlugin as EnergyAnchorPlugin
    from avalanche_esn_muc.esn.plugins.ridge import RidgePlugin as RidgePlugin
    from avalanche_esn_muc.esn.plugins.temperature import TemperaturePoolPlugin as TemperaturePoolPlugin
    from avalanche_esn_muc.esn.plus import ESNPlus as ESNPlus
    from avalanche_esn_muc.esn.strategy import ESN as ESN
    from avalanche_esn_muc.evaluation.loggers import WandBLogger as WandBLogger
    from avalanche_esn_muc.evaluation.prediction import write_predictions as write_predictions
    from avalanche_esn_muc.muc.model import MUCModel as MUCModel
    from avalanche_esn_muc.muc.plugins.exemplars import ExemplarPlugin as ExemplarPlugin
    from avalanche_esn_muc.muc.plugins.gaussians import GaussianPlugin as GaussianPlugin
    from avalanche_esn_muc.muc.plugins.lwf import SideLwFPlugin as SideLwFPlugin
    from avalanche_esn_muc.muc.plugins.mas import SideMASPlugin as SideMASPlugin
    from avalanche_esn_muc.muc.plugins.one_stage import OneStagePlugin as OneStagePlugin
    from avalanche_esn_muc.muc.plugins.rehearsal import RehearsalPlugin as RehearsalPlugin
    from avalanche_esn_muc.muc.plugins.side_classifiers import SideClassifierPlugin as SideClassifierPlugin
    from avalanche_esn_muc.muc.strategy import MUCMAS as MUCMAS
    from avalanche_esn_muc.muc.strategy import MUCLwF as MUCLwF
    from avalanche_esn_muc.muc.strategy import MUCPlus as MUCPlus
    from avalanche_esn_muc.runs.config import RunConfig as RunConfig
    from avalanche_esn_muc.runs.editing import edit_run as edit_run
    from avalanche_esn_muc.runs.evaluation import evaluate_run as evaluate_run
    from avalanche_esn_muc.runs.runner import run_training as run_training
    from avalanche_esn_muc.serialization.onnx_export import export_model as export_model
    from avalanche_esn_muc.serialization.saved_models import load_model as load_model
    from avalanche_esn_muc.serialization.saved_models import save_model as save_model
    from avalanche_esn_muc.training.metrics import AccuracyMatrix as AccuracyMatrix
    from avalanche_esn_muc.training.metrics import StageAccuracy as StageAccuracy
    from avalanche_esn_muc.training.metrics import incremental_metrics as incremental_metrics


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_IMPORTS})
