"""Either matrix library gives the stock image, whichever is faster on this processor."""

import pytest
import torch

from stages import Decoder, Denoiser, Encoder
from stages.features import layout
from stages.runtime.subclassing import stock_class
from tests.families import arguments, assert_matches, stock


@pytest.mark.parametrize("one_dnn", [False, True])
def test_both_matrix_libraries_give_the_stock_image(checkpoint, monkeypatch, one_dnn):
    monkeypatch.setattr(layout, "one_dnn_is_faster", lambda: one_dnn)
    folder, request = checkpoint("flux"), arguments("flux")
    denoiser = Denoiser(folder)

    [work] = denoiser.denoise([Encoder(folder).encode(request, 0)])

    assert_matches(Decoder(folder).decode(work), stock(folder, request, 0))
    layer = denoiser.runner.model.interceptors.modules["transformer"].x_embedder
    assert stock_class(type(layer)) is (layout.OneDnnLinear if one_dnn else torch.nn.Linear)
