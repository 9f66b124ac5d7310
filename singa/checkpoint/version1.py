"""Format 1 had one optimizer, in a form of its own, with its exchange's state beside it."""

from typing import Any

from singa._portable.tree import KEEP, Boxed


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """A rank's state, as format 2 has it."""
    optimizers = {}
    if (old := saved["optimizer"]) is not None:
        values = old["attributes"] | {
            "_saved_names": _by_parameter(old["names"]),
            "_saved_states": old["states"],
            "_saved_settings": Boxed("owner", ["_Settings", old["settings"]]),
        }
        values |= dict.fromkeys(("_saved_groups", "_saved_schedules", "_skipped"), KEEP)
        values |= {"_lr_until_next_step": None, "half_applied": False}
        optimizers["0"] = {
            "optimizer": Boxed("owner", [old["kind"], values]),
            "exchange": exchange(saved["residuals"], saved["partial_updates"]),
        }
    return saved | {"optimizers": optimizers, "buffers": {}, "layers": {}, "owners": {}}


def exchange(residuals: dict[str, Any], partial_updates: int) -> Boxed:
    partial = Boxed("owner", ["Partial", {"steps": partial_updates}])
    values = {"_residuals": _by_parameter(residuals), "_partial": partial, "_unapplied": None}
    return Boxed("owner", ["DistOpt", values])


def _by_parameter(by_path: dict[str, Any]) -> dict[Boxed, Any]:
    return {Boxed("state", path): each for path, each in by_path.items()}
