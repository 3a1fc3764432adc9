"""From a step's hidden rows to its samples, and their way back to the host."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lockstep.workers.backends.cuda.device import Device, Marker
from lockstep.workers.backends.cuda.kernels.records import word_of, words_in
from lockstep.workers.backends.cuda.kernels.sampling.fields import Rows
from lockstep.workers.backends.cuda.kernels.sampling.sampler import Needs, sample
from lockstep.workers.backends.cuda.kernels.sampling.vocabulary import Logits
from lockstep.workers.backends.cuda.slots import DeviceSlots
from lockstep.workers.backends.cuda.uploads import Uploader
from lockstep.workers.batch import LOGIT_ROW, SAMPLE, LogitRows, Masks, Samples
from lockstep.workers.errors import DigestMismatchError
from lockstep.workers.ops.sampling import sample_rows
from lockstep.workers.protocol.config import WorkerConfig

_ROWS_AT_ONCE = 256
"""Bounds the memory for logits when a whole prompt is scored."""
_DIGEST_BYTES = 8
_STEPS_IN_FLIGHT = 3


@dataclass
class SamplesInFlight:
    """A pinned buffer that is about to get the digest that the device found, and then the samples."""

    device: Device
    marker: Marker
    landing: Tensor
    count: int
    claimed_digest: int
    give_back: Callable[[Tensor], None]
    queued_at: float = field(default_factory=time.monotonic)
    samples: Samples | None = None

    def done(self) -> bool:
        with self.device.running():
            return self.device.reached(self.marker, self.queued_at)

    def wait(self) -> Samples:
        if self.samples is None:
            with self.device.running():
                self.device.wait(self.marker)
            digest, samples = np.split(self.landing.numpy(), [_DIGEST_BYTES])
            if (found := int(digest.view(np.uint64)[0])) != self.claimed_digest:
                raise DigestMismatchError(
                    f"the block tables on {self.device.name} digest to {found:016x}, not {self.claimed_digest:016x}"
                )
            self.samples = samples[: self.count * SAMPLE.itemsize].copy().view(SAMPLE)
            self.give_back(self.landing)
        return self.samples


class Sampler:
    def __init__(self, config: WorkerConfig, device: Device, uploader: Uploader, slots: DeviceSlots) -> None:
        self._has_kernel, max_rows = "sample" in config.kernels, config.max_num_batched_tokens
        self._device, self._uploader, self._slots = device, uploader, slots
        self._rows = torch.zeros((max_rows, words_in(LOGIT_ROW)), dtype=torch.int32, device=device.name)
        self._samples = torch.zeros((max_rows, words_in(SAMPLE)), dtype=torch.int32, device=device.name)
        self._no_masks = torch.zeros(1, dtype=torch.int32, device=device.name)
        self._landings: list[Tensor] = []

    def restock(self) -> None:
        """Replace the buffers of steps that were never waited for. Pinning memory can wait for the device."""
        while len(self._landings) < _STEPS_IN_FLIGHT:
            self._landings.append(self._device.pinned(_DIGEST_BYTES + self._samples.nbytes))

    def sample(
        self, hidden: Tensor, rows: LogitRows, masks: Masks | None, logits_of: Callable[[Tensor], Logits]
    ) -> SamplesInFlight:
        sent_masks = self._no_masks
        if masks is None:
            rows = rows.copy()
            rows["masked"] = 0
        elif len(masks):
            sent_masks = self._uploader.upload(masks, torch.int32)
        sent, samples = self._uploader.send(rows, self._rows), self._samples[: len(rows)]
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(first, first + _ROWS_AT_ONCE)
            logits = logits_of(hidden.index_select(0, sent[some, word_of(LOGIT_ROW, "row").value]))
            if not self._has_kernel:
                self._device.call_on_host(self._sample_by_definition, samples[some], logits.whole(), rows[some], masks)
                continue
            needs = Needs.of(rows[some], self._slots.host_params, sum(logits.widths))
            sample(logits, Rows(sent[some], self._slots.params, self._slots.tokens, sent_masks), needs, samples[some])
        if not self._landings:
            self.restock()
        landing = self._landings.pop()
        landing[:_DIGEST_BYTES].copy_(self._slots.found_digest.view(torch.uint8), non_blocking=True)
        landing[_DIGEST_BYTES:][: samples.nbytes].copy_(samples.view(-1).view(torch.uint8), non_blocking=True)
        return SamplesInFlight(
            self._device, self._device.mark(), landing, len(rows), self._slots.claimed_digest, self._landings.append
        )

    def _sample_by_definition(self, out: Tensor, logits: Tensor, rows: LogitRows, masks: Masks | None) -> None:
        """The definition runs on the host, on a copy of the slots that the rows belong to."""
        rows = rows.copy()
        slots, rows["slot"] = np.unique(rows["slot"], return_inverse=True)
        chosen, length = torch.from_numpy(slots).to(out.device), int(rows["position"].max()) + 1
        tokens = self._slots.tokens[chosen, :length].cpu()
        samples = sample_rows(logits, rows, self._slots.host_params[slots], tokens.numpy(), masks)
        self._slots.tokens[chosen, :length] = tokens.to(out.device)
        out.copy_(torch.from_numpy(samples.view(np.int32)).view_as(out))
