"""Complex tensors inside a model, as pairs of real numbers."""

import copy

import pytest
import torch

import gradsmith as gs
from gradsmith.errors import UnsupportedError
from tests.frontends.torch.agreement import Lambda, check

WINDOW = torch.hann_window(6)
TURNS = torch.polar(torch.ones(16), torch.arange(16.0))


def spectral_layer(x, w):
    """As in a Fourier neural operator."""
    spectrum = torch.fft.rfft(x)
    kept = torch.zeros_like(spectrum)
    kept[:, :, :3] = torch.einsum("bix,iox->box", spectrum[:, :, :3], torch.view_as_complex(w))
    return torch.fft.irfft(kept, x.shape[-1])


def masked_spectrogram(x, w):
    spectrum = torch.stft(x[:, 0] * w.sum(), 8, 2, 6, WINDOW, return_complex=True)
    sound = torch.istft(spectrum * spectrum.abs().sigmoid(), 8, 2, 6, WINDOW, length=x.shape[-1])
    return sound, spectrum.abs().square().log1p()


def rotary(x, w):
    pairs = torch.view_as_complex((x * w[0, :, :1, 0]).transpose(1, 2).contiguous())
    return torch.view_as_real(pairs * TURNS[: x.shape[-1]])


def arithmetic(x, w):
    z = torch.fft.fft2(x * w[0, :, :1, 0], norm="ortho")
    mixed = torch.cat([(z + 2j) / (z.conj() + 9), (z / 9).exp() - x], 1).permute(2, 0, 1).sum(-1)
    return mixed.real, mixed.imag, (z + 1j).angle()


def signals(count):
    return (torch.randn(count, 2, 7 + 2 * count),)


@pytest.mark.slow
@pytest.mark.parametrize("function", [spectral_layer, masked_spectrogram, rotary, arithmetic])
def test_at_any_batch_size_and_length(function):
    model = Lambda(function, torch.randn(2, 2, 3, 2) / 2).eval()
    check(model, signals, dynamic={"x": {2: "length"}}, tolerance=1e-4)


def test_a_jitted_step_with_spectra_and_fake_quantization():
    def stepping(model):
        def step(x):
            y = torch.fake_quantize_per_tensor_affine(model(x), 0.01, 0, -100, 100)
            return torch.autograd.grad(y.square().sum(), model.w0)[0]

        return step

    model, (x,) = Lambda(spectral_layer, torch.randn(2, 2, 3, 2)), signals(3)
    torch.testing.assert_close(gs.jit(stepping(copy.deepcopy(model)))(x), stepping(model)(x))


def test_what_gives_a_twin_its_type_is_never_taken_for_its_value():
    def inverse(x):
        return torch.istft(torch.complex(x, x), 2, 1, return_complex=True, onesided=False).real

    with pytest.raises(UnsupportedError, match="to a complex signal"):
        gs.from_torch(Lambda(inverse), signals(2))


def test_a_complex_result_is_refused():
    with pytest.raises(UnsupportedError, match="view_as_real"):
        gs.from_torch(Lambda(torch.fft.fft), signals(2))
    with pytest.raises(UnsupportedError, match="view_as_real"):
        gs.jit(lambda x: torch.fft.fft(x))(*signals(2))
