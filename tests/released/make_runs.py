"""Have a release write tiny run folders, which every later version must open and train on from.

    git worktree add ../release REVISION
    PYTHONPATH=../release python tests/released/make_runs.py tests/released/VERSION

The models are random ones of twenty words. Each run.json gets `{models}` in place of the folder that holds them.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from recipes import play, recipe

import agentrl

WORDS = ["<end>", "<user>", "<bot>", "<image>", *"abcdefghijklmno?"]
TEMPLATE = (
    "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }} "
    "{% if m.content is string %}{{ m.content }} {% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }} {% endfor %}{% endif %}"
    "<end> {% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_models():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(WORDS[:4])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    text = transformers.LlamaConfig(vocab_size=len(WORDS), eos_token_id=0, initializer_range=0.2, **SIZES)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(text).save_pretrained("models/text")
    tokenizer.save_pretrained("models/text")

    tower = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES)
    config = transformers.LlavaConfig(
        text_config=text, vision_config=tower, image_token_index=3, image_seq_length=4, vision_feature_layer=-1
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained("models/vision")
    transformers.LlavaProcessor(
        image_processor=transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        tokenizer=tokenizer,
        chat_template=TEMPLATE,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained("models/vision")


def copy_as_a_kill_leaves_it(event, arguments):
    """`killed` is `grpo` just before its last checkpoint appears, so step 3's episodes are still in the store's log."""
    if event == "os.rename" and str(arguments[1]).endswith("grpo/checkpoints/step-3"):
        shutil.copytree("grpo", "killed")


async def serve():
    """Two steps are trained, and half of a third group is waiting."""
    async with agentrl.serving(recipe("serve", "models"), "serve", train=True, port=0, steps=3) as server:
        for group, reward in [("a", 0), ("a", 1), ("b", 0), ("b", 1), ("c", 0)]:
            await play(server.url, group, reward)


def main(out):
    out.mkdir()
    os.chdir(out)
    save_models()
    sys.addaudithook(copy_as_a_kill_leaves_it)
    for name in ("grpo", "lora", "ppo", "ranks", "images"):
        agentrl.train(recipe(name, "models"), name)
    agentrl.rollout(recipe("rollout", "models"), "rollout")
    asyncio.run(serve())
    for file in Path().glob("*/run.json"):
        file.write_text(file.read_text().replace(str(Path("models").resolve()), "{models}"))
    for file in Path().rglob("*.lock"):
        file.unlink()
    Path("lora/model/README.md").unlink()  # peft's model card, which is not ours to commit


if __name__ == "__main__":
    main(Path(sys.argv[1]))
