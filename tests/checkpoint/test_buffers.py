import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from trainer.checkpoint.buffers import in_slabs

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.uint8]


def rounded_up(size):
    return 1 << (size - 1).bit_length()


@given(st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=3), st.sampled_from(DTYPES))))
def test_buffers_in_slabs_hold_their_own_values_and_can_be_saved(kinds):
    tensors = {str(n): (5 * torch.rand(shape)).to(dtype) for n, (shape, dtype) in enumerate(kinds)}
    buffers = in_slabs(tensors, pin=False)
    for key, tensor in tensors.items():
        buffers[key].copy_(tensor)
        size = buffers[key].untyped_storage().nbytes()
        assert size == rounded_up(size)
    torch.testing.assert_close(load(save(buffers)), tensors, atol=0, rtol=0)


def test_the_state_of_a_7b_model_locks_little_more_than_its_size():
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152064}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4}
    with torch.device("meta"):
        state = hf.Qwen2ForCausalLM(hf.Qwen2Config(num_hidden_layers=28, **sizes, **heads))
        buffers = in_slabs(weights := state.state_dict(), pin=False)
    slabs = {each.untyped_storage() for each in buffers.values()}
    needed = sum(each.nbytes for each in weights.values())
    assert sum(rounded_up(each.nbytes) for each in weights.values()) > 1.9 * needed
    assert needed <= sum(rounded_up(each.nbytes()) for each in slabs) < 1.05 * needed
