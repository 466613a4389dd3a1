"""The interfaces of a run on the emulator. Nothing is installed until one of them is used."""

from tests.interfaces import Cupy, Torch


class EmulatedCupy(Cupy):
    card = "small"

    @classmethod
    def mode(cls):
        from tests.emulator.arrays import using

        return using(cls.card)


class EmulatedTorch(Torch):
    takes_gpu_tensors = is_emulated = True

    @staticmethod
    def mode():
        from tests.emulator.arrays import tensors_on

        return tensors_on("small")

    def update(self, x, reset=False):
        with self.mode():
            super().update(x, reset)


EMULATED_INTERFACES = {
    "emulated-cupy": EmulatedCupy,
    "emulated-torch": EmulatedTorch,
}
