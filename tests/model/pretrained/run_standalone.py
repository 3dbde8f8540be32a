"""Use a standalone folder in a process that has neither blockport nor pydantic. It saves what it computed."""

import sys

for name in ("blockport", "pydantic", "pydantic_core", "kernels"):  # `kernels` does not import beside version 4.
    sys.modules[name] = None


def main(folder, out):
    import torch
    import transformers

    trusted, ids = {"trust_remote_code": True}, torch.tensor([[5, 9, 3, 2, 7, 8], [0, 0, 4, 3, 17, 1]])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **trusted)
    widths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, arguments: widths.append(arguments[0].size(1)))
    results = {"tokens": model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=4, do_sample=False)}
    results |= {"widths": list(widths), "logits": model(ids).logits, "version": transformers.__version__}
    results["hidden"] = transformers.AutoModel.from_pretrained(folder, **trusted)(ids).last_hidden_state
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, **trusted)
    results["scores"] = classifier(ids).logits
    classifier.save_pretrained(f"{out}/classifier")

    import peft

    model.resize_token_embeddings(40, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    options = {"max_steps": 2, "learning_rate": 0.01, "save_strategy": "no", "gradient_checkpointing": True}
    arguments = transformers.TrainingArguments(out, use_cpu=True, report_to=[], **options)
    rows, collator = [{"input_ids": row} for row in ids.tolist()], transformers.DataCollatorWithFlattening()
    transformers.Trainer(model, arguments, train_dataset=rows, data_collator=collator).train()
    results["tuned"] = model.eval()(ids).logits
    model.merge_and_unload().save_pretrained(f"{out}/tuned")
    torch.save({**results, "ids": ids}, f"{out}/results.pt")


main(*sys.argv[1:])
