"""Audit a fine-tuned DistilBERT: does it read praise, complaints, or merely talk of food?

It takes a CSV with the columns `text` and `label` (1 is positive), such as the UCI Sentiment Labelled
Sentences (Kotzias et al. 2015). A concept's examples are the sentences that hold one of its words.
"""

import argparse
from pathlib import Path

import pandas as pd
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_tcav import TCAVResult, tcav

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS = {
    "praise": "great|excellent|wonderful|amazing",
    "complaint": "bad|terrible|awful|worst",
    "food": "food|chicken|pizza|salad|steak",
}


def main(path: Path, scored: int = 500) -> TCAVResult:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSequenceClassification.from_pretrained(MODEL)
    table = pd.read_csv(path).drop_duplicates("text").sample(frac=1, random_state=0)
    validation, spare = table[:scored], table[scored:]

    def encode(rows: pd.DataFrame) -> list[dict[str, object]]:
        return [{**tokenizer(row.text, truncation=True), "labels": row.label} for row in rows.itertuples()]

    concepts = {
        name: encode(spare[spare["text"].str.contains(rf"\b(?:{words})\b", case=False)][:40])
        for name, words in WORDS.items()
    }
    loader = DataLoader(encode(validation), batch_size=16, collate_fn=DataCollatorWithPadding(tokenizer))
    return tcav(model, loader, concepts, audit="examples")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    result = main(parser.parse_args().csv)
    scores = result.to_frame().query("target == 'POSITIVE'")[["concept", "layer", "score", "effect", "significant"]]
    print(result, scores.round(2).to_string(index=False), sep="\n\n")
    top = result.to_frame("extremes").query("concept == 'praise' and end == 'most'").tail(6)
    print("\nMost aligned with praise, at the deepest layer:", *top["text"], sep="\n  ")
