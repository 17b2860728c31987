"""Small models, LoRAs with perturbed weights, and reference implementations of the orthogonality penalty."""

import copy

import tokenizers
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import gola_peft
from gola_peft.layers.weight import PartitionedLoraWeight
from gola_peft.tuner.training_states import get_single_active_state

TOKENS = torch.randint(3, 60, (8, 10), generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def build_llama(head="CausalLM", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes | {"num_attention_heads": 4, "pad_token_id": 0} | settings)
    return getattr(transformers, f"LlamaFor{head}")(config)


def build_gpt2(head="LMHeadModel", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
    special_token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return getattr(transformers, f"GPT2{head}")(transformers.GPT2Config(**sizes | special_token_ids | settings))


def build_t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def build_bart():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    stack_sizes = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=64, d_model=16, **stack_sizes))


def build_tokenizer():
    words = ["<pad>", "<eos>", "<unk>", *(f"w{index}" for index in range(3, 64))]
    backend_tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>")
    )
    backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, pad_token="<pad>", eos_token="<eos>"
    )


def build_chat_tokenizer():
    tokenizer = build_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ {'system': 'w3', 'user': 'w4', 'assistant': 'w5'}[m.role] }} "
        "{{ m.content }} <eos> {% endfor %}{{ 'w5 ' if add_generation_prompt }}"
    )
    return tokenizer


class ConvNet(nn.Module):
    def __init__(self, groups=1):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 8, 3, stride=2, padding=1, padding_mode="reflect")
        self.point = nn.Conv2d(8, 12, 1, groups=groups)
        self.norm = nn.BatchNorm2d(12)
        self.fc = nn.Linear(12, 20)
        self.head = nn.Linear(20, 5)

    def forward(self, images):
        return self.head(self.fc(self.norm(self.point(self.conv(images).relu())).mean((2, 3))).tanh())


def run_forward(model, **kwargs):
    if any(isinstance(module, ConvNet) for module in model.modules()):
        return model(IMAGES, **kwargs)
    if any(getattr(getattr(module, "config", None), "is_encoder_decoder", False) for module in model.modules()):
        kwargs["decoder_input_ids"] = TOKENS
    return model(input_ids=TOKENS, **kwargs).logits


@torch.no_grad()
def compute_outputs(model, **kwargs):
    return run_forward(model.eval(), **kwargs)


@torch.no_grad()
def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def build_trained_lora(base, seed=1, **settings):
    """Build a PEFT LoRA model and add Gaussian noise to every trainable tensor."""
    model = get_peft_model(base, LoraConfig(**{"r": 8, "lora_alpha": 16} | settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in get_trainable_parameters(model):
            parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter.dtype), alpha=0.05)
    return model


def build_gola(base=build_llama, lora=None, **overrides):
    """Build a GOLA model by converting the result of `build_trained_lora`."""
    return get_peft_model(base(), gola_peft.from_lora(build_trained_lora(base(), **lora or {}), **overrides))


def get_trainable_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train_model(model, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        run_forward(model).float().sin().mean().backward()
        optimizer.step()
    return model


def list_factors(model):
    return [module for module in model.modules() if isinstance(module, PartitionedLoraWeight)]


def get_state(model):
    """Return the training state of the active adapter."""
    return get_single_active_state(model)


def flatten_ranks(model, part):
    """Concatenate the `part` tensors ("crucial" or "redundant") of all factors into one vector."""
    return torch.cat([getattr(factor, part).detach().flatten() for factor in list_factors(model)])


def snapshot_state(model):
    """Capture the model state that a failed call must not change."""
    return (
        repr(model),
        {key: tensor.tolist() for key, tensor in model.state_dict().items()},
        [parameter.requires_grad for parameter in model.parameters()],
        [(module.training, sorted(vars(module))) for module in model.modules()],
        copy.deepcopy(getattr(model, "peft_config", None)),
    )


def compute_literal_term(weight, axis, group_count, first_group, second_group):
    """Compute sum|A_iᵀ A_j| or sum|B_iᵀ B_j| directly from the paper's formula."""
    group_weights = weight.flatten(1).chunk(group_count, axis)
    return (group_weights[first_group].T @ group_weights[second_group]).abs().sum()


def compute_literal_penalty(model, orth_weight, axes=(0, 1)):
    """Compute `orth_weight` times the mean term over all factors and group pairs, without sampling."""
    terms = [
        torch.stack(
            [
                compute_literal_term(factor.redundant, factor.axis, factor.groups, first_group, second_group)
                for first_group in range(factor.groups)
                for second_group in range(first_group)
            ]
        ).mean()
        for factor in list_factors(model)
        if factor.axis in axes
    ]
    return orth_weight * torch.stack(terms).mean()


def compute_bounded_gradient(task_gradient, penalty_gradient, factor, orth_weight):
    """Compute the automatic penalty's gradient for a factor with two groups, from the unbounded `penalty_gradient`."""
    group_rms = [
        group_gradient.square().mean().sqrt().expand_as(group_gradient)
        for group_gradient in penalty_gradient.chunk(2, factor.axis)
    ]
    return task_gradient.abs() * (
        0.1 * orth_weight / 1.4e-3 * penalty_gradient / torch.cat(group_rms, factor.axis)
    ).clamp(-1, 1)
