"""LoRA on released, trained weights, against `transformers` with PEFT."""

import pytest

import hla_jax

from support.checkpoints import within

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

NAME, STEPS, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, 5e-4
TALKS = [
    ["Who keeps the lighthouse?", "Old Marit keeps it.", "Since when?", "Since the great storm."],
    ["Name the ferry.", "It is the Grey Heron."],
]
CHATS = [[{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(talk)] for talk in TALKS]


def padded_for_transformers(tokenizer):
    """Marks each reply and its `<|im_end|>` by their characters, without our masks or packing."""
    texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in CHATS]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    batch["labels"] = batch["input_ids"] * 0 - 100
    for row, (text, talk) in enumerate(zip(texts, TALKS, strict=True)):
        for reply in talk[1::2]:
            first, last = (batch.char_to_token(row, text.index(reply) + n) for n in (0, len(reply)))
            batch["labels"][row, first : last + 1] = batch["input_ids"][row, first : last + 1]
    return batch


def test_ten_steps_follow_pefts_losses_and_the_adapter_gives_its_logits(tmp_path):
    torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.save_pretrained(tmp_path / "start")
    batch, expected = padded_for_transformers(transformers.AutoTokenizer.from_pretrained(NAME)), []
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, weight_decay=0)
    for _ in range(STEPS):
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    llm = hla_jax.load(NAME, "float32", adapter=tmp_path / "start", progress=False)
    run = hla_jax.finetune(llm, CHATS, steps=STEPS, learning_rate=RATE, lora_rank=8, progress=False)
    assert expected[-1] < expected[0] / 4
    within(run.losses, expected, 3e-4)

    llm.save(tmp_path / "end", format="peft")
    model = peft.PeftModel.from_pretrained(model.unload(), tmp_path / "end")
    ids = batch["input_ids"][:1]
    with torch.no_grad():
        within(llm.logits(ids[0].tolist()), model(ids).logits[0].numpy(), 1e-3)
