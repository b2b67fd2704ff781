"""A task that a random model with twenty words learns in seconds: say "yes"."""

import tokenizers
import torch
import transformers

from agentrl import Recipe

WORDS = ["<end>", "<user>", "<bot>", "yes", "no", *"abcdefghijklmn?"]
TEMPLATE = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_model(folder, kind=transformers.AutoModelForCausalLM, **options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(WORDS[:3])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(WORDS), eos_token_id=0, initializer_range=0.2, **SIZES, **options)
    kind.from_config(config).save_pretrained(folder)
    return str(folder)


def says_yes(trajectory, task):
    return (trajectory.final_answer or "").split().count("yes") / 2


def toy_recipe(model, **settings):
    prompts = [{"prompt": f"{first} {second}"} for first in "abcde" for second in "fghi"]
    defaults = {"steps": 12, "max_new_tokens": 2, "learning_rate": 1e-2, "eval_samples": 8, "dtype": "float32"}
    given = {"tasks": prompts[4:], "eval_tasks": prompts[:4], "reward": says_yes}
    return Recipe(model=model, **defaults | given | settings)
