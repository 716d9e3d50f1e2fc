"""Blocks that no tested architecture has, for which a plan must be right or absent."""

import pytest
import torch
from torch.nn import functional

from stages.features.layout import OneDnnLinear
from stages.features.parallel.groups import play
from stages.features.parallel.tokens import Planner, blocks_wrapped, run_shared


class Block(torch.nn.Module):
    processor = None

    def __init__(self, oddity=None):
        super().__init__()
        self.oddity, self.project = oddity, torch.nn.Linear(8, 8)

    def forward(self, picture, prompt, mask):
        both = [picture, prompt] if self.oddity == "picture first" else [prompt, picture]
        heads = self.project(torch.cat(both, 1)).unflatten(-1, (4, 2)).transpose(1, 2)
        causal = self.oddity == "causal"
        mask = None if causal else mask[:, None, None]
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, mask, is_causal=causal)
        parts = mixed.transpose(1, 2).flatten(2).split([part.shape[1] for part in both], 1)
        update, other = parts if self.oddity == "picture first" else parts[::-1]
        if self.oddity == "faint convolution":
            update = update + 0.03 * picture.roll(1, 1)
        return picture + update, prompt + other


class Network(torch.nn.Module):
    def __init__(self, oddity):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(oddity) for _ in range(3))

    def forward(self, picture, prompt, mask):
        picture, prompt = self.blocks[0](picture, prompt, mask)
        picture[:, :3] += 1
        for block in self.blocks[1:]:
            picture, prompt = block(picture, prompt, mask)
        return picture.cumsum(1)


def inputs(pictures, prompts, dtype, hidden=0):
    mask = torch.arange(pictures + prompts)[None] >= hidden
    return torch.randn(1, pictures, 8).to(dtype), torch.randn(1, prompts, 8).to(dtype), mask


def learned(oddity, dtype, lengths=(12, 6)):
    torch.manual_seed(0)
    network, planner = Network(oddity).to(dtype).requires_grad_(False), Planner()
    with blocks_wrapped(network):
        return network, planner, planner.learn(lambda: network(*inputs(*lengths, dtype)))[1]


@pytest.mark.parametrize("oddity", ["picture first", "prompt first"])
@pytest.mark.parametrize("tried_at", [(12, 6), (8, 8)], ids=str)
@pytest.mark.parametrize(("ranks", "prompts"), [(2, 5), (3, 5), (4, 2), (5, 7)])
def test_a_plan_from_a_full_mask_holds_at_other_lengths(oddity, tried_at, ranks, prompts):
    network, planner, _ = learned(oddity, torch.float32, tried_at)
    given = inputs(17, prompts, torch.float32, hidden=4)

    with blocks_wrapped(network):
        results = play(ranks, lambda g: run_shared(lambda: network(*given), planner.plans, g))

    for output, coverage in results:
        assert coverage.planned == 3
        torch.testing.assert_close(output, network(*given))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("oddity", ["causal", "faint convolution", None])
def test_only_a_block_whose_tokens_meet_in_attention_alone_gets_a_plan(oddity, dtype):
    assert learned(oddity, dtype, (200, 6))[2].planned == (0 if oddity else 3)


def shared_with(last):
    """What two played ranks give, if the network's last block is followed by this function."""
    network, planner, _ = learned("picture first", torch.float32)
    given = inputs(17, 5, torch.float32)

    def call():
        return last(network.blocks[0](*given)[0])

    with blocks_wrapped(network):
        results = play(2, lambda group: run_shared(call, planner.plans, group))
    return [output for output, _ in results], call()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_a_layer_of_one_dnn_can_follow_a_shared_block():
    outputs, whole = shared_with(OneDnnLinear(8, 3).requires_grad_(False))

    torch.testing.assert_close(outputs, [whole, whole])


@pytest.mark.parametrize("operator", [torch.ops.aten.sin, torch.ops.aten.sin.default], ids=str)
def test_an_operator_that_is_given_a_shard_raises_and_does_not_end_the_process(operator):
    with pytest.raises(ValueError, match=r"aten\.sin"):
        shared_with(operator)
