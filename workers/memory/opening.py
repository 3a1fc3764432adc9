"""From a rank's `Load` command to its memory."""

import hashlib
import logging
import sys

from lockstep.workers.memory.daemons import UNSUPPORTED, identify_code
from lockstep.workers.memory.host import HostSegments
from lockstep.workers.memory.interface import Memory
from lockstep.workers.memory.keeper_link import KeeperLink
from lockstep.workers.memory.kept import KeptMemory
from lockstep.workers.memory.segments import Segments
from lockstep.workers.protocol.config import Device
from lockstep.workers.protocol.messages import Load
from lockstep.workers.protocol.wire import encode

logger = logging.getLogger("lockstep.rank")


def open_memory(command: Load) -> Memory:
    config, placement = command.config, command.placement
    if not config.keeps_memory or sys.platform != "linux":
        return Memory()
    source = segments_of(config.device, placement.device_index)
    shard = [config, command.lineage, placement.shard, source.device, identify_code()]
    key = hashlib.sha256(encode(shard)).hexdigest()
    try:
        keeper = KeeperLink(key, None if source.device == "cpu" else source.device)
    except UNSUPPORTED as error:
        logger.warning("memory is not kept for this rank's replacement, as that needs Linux 5.3 or later: %s", error)
        return Memory()
    return KeptMemory(keeper, source, inherit=command.inherit)


def segments_of(device: Device, index: int) -> Segments:
    if device == "cpu":
        return HostSegments()
    from lockstep.workers.memory.gpu import GpuSegments

    return GpuSegments(index)


identify_code()  # Now, as the files may have changed by the time that a spare is called.
