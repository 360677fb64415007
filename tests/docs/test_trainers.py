"""The blocks of the page on trainers, with no launcher. tests/elastic/integrations launches the same, with faults."""

import pytest

from tests.docs.pages import covers, executed

pytestmark = pytest.mark.services


@covers("trainers.md", attaching="elastic.attach(", accelerate="accelerator.prepare(")
def test_an_attached_trainer_and_an_accelerated_loop_learn(attaching, accelerate, tmp_path, capfd):
    import torch
    from accelerate import Accelerator
    from transformers import Trainer, TrainingArguments

    from covey import elastic
    from covey.core.errors import UsageError

    class Line(torch.nn.Linear):
        def forward(self, x, labels=None):
            y = super().forward(x)
            return y if labels is None else {"loss": torch.nn.functional.mse_loss(y, labels)}

    x = torch.linspace(-1, 1, 400)[:, None]
    rows = [{"x": one, "labels": 2 * one} for one in x]
    arguments = TrainingArguments(tmp_path, use_cpu=True, learning_rate=0.2, save_strategy="no", disable_tqdm=True)
    trainer = Trainer(Line(1, 1), arguments, train_dataset=rows)
    executed(attaching, trainer=trainer)
    assert trainer.model.weight.item() == pytest.approx(2, abs=0.05)
    assert "nothing is saved" in capfd.readouterr().err
    with pytest.raises(UsageError, match="not a Line"):
        elastic.attach(trainer.model)

    model = Line(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    names = {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 99)}
    names["loader"] = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, 2 * x), 8, shuffle=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    executed(accelerate, elastic=elastic, accelerator=accelerator, loss=torch.nn.functional.mse_loss, **names)
    assert model.weight.item() == pytest.approx(2, abs=0.05)
