"""Storage of plugin states next to a saved model, as one `<state_name>.safetensors` file per plugin."""

from pathlib import Path

from avalanche_esn_muc.training.plugin import Plugin
from avalanche_esn_muc.training.protocol import StagedStrategyProtocol
from avalanche_esn_muc.utils.tensor_files import read_tensors, write_tensors


def get_state_names(strategy: StagedStrategyProtocol) -> list[str]:
    """Return the `state_name` of each stateful plugin of `strategy`."""
    return [plugin.state_name for plugin in strategy.plugins if isinstance(plugin, Plugin) and plugin.state_name]


def get_plugin_state_path(model_directory: Path, state_name: str) -> Path:
    """Return the file that stores the state of the plugin with `state_name`."""
    return model_directory / f"{state_name}.safetensors"


def list_plugin_state_paths(model_directory: Path) -> list[Path]:
    """Return the files in `model_directory` that store the state of a plugin."""
    return [path for path in model_directory.glob("*.safetensors") if not path.name.startswith("weights-")]


def write_plugin_states(strategy: StagedStrategyProtocol, model_directory: Path) -> None:
    """Write each non-empty plugin state of `strategy` to `model_directory`."""
    for state_name, state in strategy.get_plugin_states().items():
        write_tensors(get_plugin_state_path(model_directory, state_name), state)


def restore_plugin_states(strategy: StagedStrategyProtocol, model_directory: Path) -> None:
    """Load the state of each plugin of `strategy` that has a file in `model_directory`."""
    paths = {name: get_plugin_state_path(model_directory, name) for name in get_state_names(strategy)}
    strategy.load_plugin_states({name: read_tensors(path)[0] for name, path in paths.items() if path.is_file()})
