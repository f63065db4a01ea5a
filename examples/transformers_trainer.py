"""Fine-tune a small BERT with transformers' Trainer, on a dataset in which one rating is missing.

python examples/transformers_trainer.py  # needs transformers, accelerate and datasets
"""

import math
import random

from datasets import Dataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from lightning_gradguard import LoopGuard

random.seed(0)
reviews = [[random.randrange(100) for _ in range(12)] for _ in range(400)]
ratings = [sum(tokens) / 600 for tokens in reviews]
ratings[123] = math.nan  # the finding names this index, whatever the shuffle and the split make of it
parts = Dataset.from_dict({"input_ids": reviews, "labels": ratings}).shuffle(seed=0).train_test_split(0.1, seed=0)

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = BertForSequenceClassification(BertConfig(vocab_size=100, num_labels=1, **sizes))
arguments = TrainingArguments("out", num_train_epochs=1, eval_strategy="epoch", report_to="none", disable_tqdm=True)
guard = LoopGuard(action="skip")
Trainer(model, arguments, train_dataset=parts["train"], eval_dataset=parts["test"], callbacks=[guard]).train()
