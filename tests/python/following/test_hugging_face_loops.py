"""Whole loops through transformers, peft and Accelerate, on tiny models with random weights."""

import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

from following import toy_tasks as toy
from following.harness import like_eager
from following.libraries import fresh_accelerate, tiny_llama

# The libraries take seconds to import, so each test imports its own.


@like_eager
def test_llama_returns_its_output_object(compile, device):
    from transformers import get_scheduler

    model = tiny_llama().to(device)
    optimizer = optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95), 1e-6, 0.05)
    scheduler = get_scheduler("cosine", optimizer, num_warmup_steps=2, num_training_steps=15)

    @compile
    def run(words):
        output = model(words, labels=words)
        output.loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return output

    outputs = [run(toy.sentences(3, 9, device)) for _ in range(12)]
    seen = [(type(each).__name__, list(each), each.loss, each.logits) for each in outputs]
    return seen, scheduler.get_last_lr(), model.state_dict()


@like_eager
def test_bert_meets_batches_with_and_without_padding(compile, device):
    import transformers

    config = transformers.BertConfig(
        vocab_size=toy.WORDS,
        max_position_embeddings=16,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        num_labels=3,
    )
    model = transformers.BertForSequenceClassification(config).to(device).train()
    groups = [
        {"params": [each for each in model.parameters() if each.ndim == rank], "weight_decay": rate}
        for rank, rate in ((1, 0.0), (2, 0.02))
    ]
    optimizer = optim.AdamW(groups, 2e-3, eps=1e-6)
    scheduler, log = transformers.get_linear_schedule_with_warmup(optimizer, 3, 25), []

    @compile
    def run(encoding):
        output = model(**encoding.to(device))
        output.loss.backward()
        optimizer.step()
        scheduler.step()
        model.zero_grad()
        log.append((output.loss.item(), output.logits.numpy(force=True)))

    for shortest in [8, 2, 2] * 7:
        batch = toy.tokenized(4, 8, shortest) | {"labels": torch.randint(3, (4,))}
        run(transformers.BatchEncoding(batch))
    # Softmax cancels the keys' bias, so Adam moves it by rounding alone.
    return log, {name: each for name, each in model.state_dict().items() if "key.bias" not in name}


@like_eager
def test_lora_with_checkpointing_and_scores_without_the_adapter(compile, device):
    import peft

    frozen = tiny_llama(use_cache=False)
    frozen.gradient_checkpointing_enable({"use_reentrant": False})
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], r=2, lora_dropout=0.15
    )
    model = peft.get_peft_model(frozen, adapter).to(device).train()
    trained = filter(lambda weight: weight.requires_grad, model.parameters())
    optimizer = optim.AdamW(trained, 2e-3, eps=1e-5)
    held_out, log = toy.sentences(2, 7, device), []

    @compile
    def run(**inputs):
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for call in range(14):
        batch = toy.tokenized(4, 9)
        batch["attention_mask"][-1, -1] = 0
        log.append(run(**{name: column.to(device) for name, column in batch.items()}))
        if call in (3, 7):
            with model.disable_adapter(), torch.no_grad():
                log.append(model(held_out, labels=held_out).loss)
    return log, model.state_dict()


@like_eager
def test_accelerate_accumulates_up_to_the_end_of_each_epoch(compile, device):
    from accelerate import Accelerator

    with fresh_accelerate():
        accelerator = Accelerator(gradient_accumulation_steps=3, cpu=device.type == "cpu")
        model = toy.perceptron(toy.FEATURES, 16, toy.CLASSES).insert(2, nn.Dropout(0.1))
        optimizer = optim.AdamW(model.parameters(), 4e-3)
        scheduler = optim.lr_scheduler.PolynomialLR(optimizer, 20)
        loader = toy.point_loader(27, 6)
        model, optimizer, scheduler, loader = accelerator.prepare(
            model, optimizer, scheduler, loader
        )

        @compile
        def run(x, labels):
            with accelerator.accumulate(model):
                loss = cross_entropy(model(x), labels)
                accelerator.backward(loss)
                if updating := accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.4)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return updating, accelerator.gather(loss.detach()).item(), scheduler.get_last_lr()

        return [run(*batch) for _ in range(7) for batch in loader], model.state_dict()


@like_eager
def test_the_trainer_updates_outside_its_training_step(compile, device, tmp_path):
    import transformers

    columns = toy.tokenized(24, 9)
    columns["attention_mask"][:, -1] = 0
    rows = [{name: column[row] for name, column in columns.items()} for row in range(24)]
    with fresh_accelerate():
        options = transformers.TrainingArguments(
            str(tmp_path),
            use_cpu=device.type == "cpu",
            max_steps=9,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            learning_rate=2e-3,
            warmup_steps=2,
            adam_epsilon=1e-6,
            logging_steps=1,
            disable_tqdm=True,
            report_to="none",
            save_strategy="no",
        )
        trainer = transformers.Trainer(tiny_llama(), options, train_dataset=rows)
        trainer.training_step = compile(trainer.training_step)
        outcome = trainer.train()
    *updates, _ = trainer.state.log_history  # the last entry has timings
    log = [(each["loss"], each["grad_norm"], each["learning_rate"]) for each in updates]
    return log, outcome.global_step, outcome.training_loss, trainer.model.state_dict()


@like_eager(ends="replayed")
def test_t5_copies_its_configuration_in_each_call(compile, device):
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=toy.WORDS, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).to(device)
    optimizer = optim.SGD(model.parameters(), 0.01)

    @compile
    def run(words):
        loss = model(words, labels=words).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return [run(toy.sentences(3, 9, device)) for _ in range(8)], model.state_dict()
