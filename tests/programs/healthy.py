"""Correct programs: `python healthy.py NAME...`. Each prints figures that guard pages must not change."""

import contextlib
import itertools
import json
import sys

import torch
import torch.nn.functional as F

VISION_MODELS = (
    *("resnet18", "convnext_atto", "efficientnet_b0", "mobilenetv3_small_100", "densenet121", "regnety_002"),
    *("vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "mixer_s16_224", "poolformer_s12"),
)
LANGUAGE_MODELS = ("bert", "roberta", "gpt2", "opt", "gpt_neox", "llama", "mistral", "qwen2", "phi", "gemma")


def noise(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def figure(*tensors):
    return [tensor.detach().float().abs().mean().item() for tensor in tensors]


def train_once(model, batch):
    output = model.cuda()(batch)
    loss = (output if torch.is_tensor(output) else output[0]).float().square().mean()
    loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    return figure(loss)


def resnet():
    from torchvision import models

    with torch.autocast("cuda", torch.bfloat16):
        figures = train_once(models.resnet50(), noise(7, 3, 223, 221))
    mobile = models.mobilenet_v3_small().to(memory_format=torch.channels_last)
    return figures + train_once(mobile, noise(5, 3, 97, 99))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=5003, num_hidden_layers=4, **sizes)).cuda().bfloat16()
    tokens = torch.randint(5003, (3, 257), device="cuda")
    mask = torch.ones_like(tokens)
    mask[0, :9] = 0
    loss = model(tokens, attention_mask=mask, labels=tokens).loss
    loss.backward()
    return figure(loss, model.generate(tokens, attention_mask=mask, max_new_tokens=12))


def sdpa():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    figures = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        for length in (2, 18, 258, 1002):
            queries = noise(3, 5, length, 64, dtype=torch.half, requires_grad=True)
            with sdpa_kernel(backend):
                F.scaled_dot_product_attention(queries, queries, queries, is_causal=True).sum().backward()
            figures += figure(queries.grad)
    return figures + decoding()


def decoding():
    """With few queries and many keys, FlashAttention splits the keys, and its last kernel writes past a tensor."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    figures = []
    for heads, size in ((12, 64), (3, 96), (7, 128), (12, 64)):
        queries, keys = (noise(1, heads, length, size, dtype=torch.half) for length in (1, 2000))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            figures += figure(F.scaled_dot_product_attention(queries, keys, keys))
    return figures


def gemm():
    shapes = ((1, 1, 1), (1, 33, 7), (17, 1, 129), (127, 255, 63), (1000, 1000, 1000), (8, 4096, 11008), (513, 72, 40))
    figures = []
    for dtype in (torch.half, torch.bfloat16, torch.float, torch.double):
        for m, n, k in shapes:
            linear = F.linear(noise(m, k, dtype=dtype), noise(n, k, dtype=dtype), noise(n, dtype=dtype))
            figures += figure(linear, noise(3, m, k, dtype=dtype) @ noise(3, k, n, dtype=dtype))
    return figures


def rnn():
    return train_once(torch.nn.LSTM(37, 53, 2), noise(19, 5, 37))


def block(x, weight):
    return F.gelu(F.layer_norm(x @ weight, (77,))).softmax(-1).square().sum()


def compiled():
    x = noise(33, 65, requires_grad=True)
    torch.compile(block)(x, noise(65, 77)).backward()
    return figure(x.grad)


def reduce_overhead():
    torch.compiler.reset()
    step, figures = torch.compile(block, mode="reduce-overhead"), []
    for _ in range(4):
        x = noise(33, 65, requires_grad=True)
        step(x, noise(65, 77)).backward()
        figures += figure(x.grad)
    return figures


def graph():
    x, captured = noise(1000), torch.cuda.CUDAGraph()
    (x * 2).abs().sum()
    with torch.cuda.graph(captured):
        total = (x * 2).abs().sum()
    torch.cuda.empty_cache()
    others = [torch.ones(1000, device="cuda") for _ in range(8)]  # must not land in the graph's scratch memory
    captured.replay()
    return figure(total, *others)


def two_streams():
    data = torch.utils.data.TensorDataset(torch.randn(64, 512, 512))
    copier, weight, total = torch.cuda.Stream(), noise(512, 512) / 23, torch.zeros((), device="cuda")
    for (batch,) in torch.utils.data.DataLoader(data, batch_size=4, num_workers=2, pin_memory=True):
        with torch.cuda.stream(copier):
            batch = batch.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(copier)
        batch.record_stream(torch.cuda.current_stream())
        torch.cuda._sleep(20_000_000)  # the next copy would overwrite this batch if its memory were reused too soon
        total += (batch @ weight).square().sum() * batch[0, 0, 0]
        del batch
    return figure(total)


def allocator_features():
    torch.backends.cudnn.benchmark = True
    figures = train_once(torch.nn.Conv2d(3, 8, 3), noise(2, 3, 33, 33))
    torch.backends.cudnn.benchmark = False
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    noise(1000)
    assert torch.cuda.memory_summary() and torch.cuda.memory_reserved() >= before
    assert torch.accelerator.memory_allocated() == before
    try:
        torch.empty(2**40, device="cuda")
    except torch.OutOfMemoryError:
        figures.append(torch.cuda.max_memory_allocated() - before)
    return figures


def operators():
    """A few of torch's own samples of every operator. Those that it refuses here are no concern of ours."""
    from torch.testing._internal.common_methods_invocations import op_db

    ran = 0
    for operator in (each for each in op_db if torch.float32 in each.supported_dtypes("cuda")):
        with contextlib.suppress(TypeError, ValueError, NotImplementedError, RuntimeError):
            for sample in itertools.islice(operator.sample_inputs("cuda", torch.float32), 6):
                operator(sample.input, *sample.args, **sample.kwargs)
            ran += 1
        torch.cuda.synchronize()
    assert ran > 600, ran
    return [ran]


def vision(names=VISION_MODELS):
    import timm

    return [train_once(timm.create_model(name), noise(3, 3, 224, 224))[0] for name in names]


def language(names=LANGUAGE_MODELS):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 4}
    figures = []
    for name in names:
        config = AutoConfig.for_model(name, vocab_size=1003, pad_token_id=0, num_hidden_layers=2, **sizes)
        figures += train_once(AutoModel.from_config(config).bfloat16(), torch.randint(1003, (3, 77), device="cuda"))
    return figures


def three_models():
    return vision(["resnet18", "vit_tiny_patch16_224"]) + language(["llama"]) + decoding()


if __name__ == "__main__":
    results = {}
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        results[name] = globals()[name]()
    print("figures", json.dumps(results))
