"""One file a method. Each says how a run is planned and which mechanism carries it out."""

from dpclip.methods.anchored import Anchored
from dpclip.methods.base import Method
from dpclip.methods.batch import BatchClipping
from dpclip.methods.gcl import GroupClipping
from dpclip.methods.logit import LogitClipping
from dpclip.methods.moments import Moments
from dpclip.methods.nonprivate import NonPrivate

METHODS: dict[str, type[Method]] = {
    "moments": Moments,
    "gcl": GroupClipping,
    "anchored": Anchored,
    "batch": BatchClipping,
    "logit": LogitClipping,
    "nonprivate": NonPrivate,
}
