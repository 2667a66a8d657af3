"""Fine-tunes a language model on real text: `python examples/huggingface_trainer.py`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import stepwatch as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lora", action="store_true", help="train a LoRA adapter; needs peft")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
paragraphs = [each for each in "\n\n".join(topics.values()).split("\n\n") if len(each) > 100]
data = [tokenizer(each, truncation=True, max_length=64) for each in paragraphs]

model = AutoModelForCausalLM.from_pretrained(args.model)
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

trainer = Trainer(
    model,
    TrainingArguments(
        "runs/huggingface_output",
        max_steps=args.steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=2e-3 if args.lora else 1e-4,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=10,
        save_strategy="no",
    ),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data[32:],
    eval_dataset=data[:32],
)
sw.attach(trainer, config=Path(__file__).with_name("stepwatch.yaml"))
trainer.train()
