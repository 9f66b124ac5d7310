"""From the share of its time that a rank waits, to the exchange mode that would help."""

_TOLERABLE_SHARE = 0.1
_POWER_SGD_SAVING = 50  # It depends on the model; this is on the low side.
_DILOCO = "strategy=dist.DiLoCo(every=50) exchanges each parameter only every 50 steps"


class Statistics(dict[str, float]):
    """The advice is no item, so that programs can subtract or log all of the items."""

    advice = ""


def advise(wait_share: float, hosts: int, strategy: str = "Dense") -> str:
    """It names the mildest mode that sends little enough to make the waiting tolerable."""
    if wait_share <= _TOLERABLE_SHARE:
        return "no other mode would save much"
    if hosts == 1:
        return "on one host that is mostly for the slowest rank, so larger or more even steps help"
    if strategy == "DiLoCo":
        return "a larger `every` would exchange less often"
    if strategy not in ("Dense", "Sharded", "Half"):
        return _DILOCO
    sent = 0.5 if strategy == "Half" else 1
    # The part of a dense exchange's bytes that would travel in a tolerable time.
    affordable = sent * (1 / wait_share - 1) / (1 / _TOLERABLE_SHARE - 1)
    if affordable >= 0.5:
        return "strategy=dist.Half() sends half as much"
    if affordable >= 1 / _POWER_SGD_SAVING:
        return "strategy=dist.PowerSGD(rank=4) sends a small part of each weight's gradient"
    return _DILOCO
