from pathlib import Path

import pytest
from tokenizers import Tokenizer, processors

from tests.support.adapters import save_adapter
from tests.support.gateway import engines, gateway
from tests.support.tiny_models import save_model

TEMPLATE = (
    "{% if tools %}<|start|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="package")
def engine(tmp_path_factory):
    """Its tokenizer adds a start token, and it has the adapter `tuned`."""
    folder = Path(save_model(tmp_path_factory.mktemp("model")))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    adapter = save_adapter(tmp_path_factory.mktemp("adapter"), str(folder))
    with engines(tmp_path_factory.mktemp("engine"), 1, str(folder), f"--adapter=tuned={adapter}") as (started,):
        yield started.wait_ready()
        assert "Traceback" not in started.stderr


@pytest.fixture(scope="package")
def router(engine, tmp_path_factory):
    with gateway(tmp_path_factory.mktemp("gateway"), [engine]) as started:
        yield started


@pytest.fixture(params=["engine", "router"])
def front(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def reference(engine):
    """transformers' tokenizer for the model."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(engine.model)
