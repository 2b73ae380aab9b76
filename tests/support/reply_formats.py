"""Small chat templates in each family's form, and replies as that family's models write them.

The replies are written out here and derive from none of our formats. The templates refuse or drop what the published
ones do.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer as Backend

from specfleet_api.generation import ModelInfo
from specfleet_engine.core.input_processor import InputProcessor
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_gateway.openai.requests import ChatBody
from specfleet_gateway.openai.responses import make_choice
from tests.support.tiny_models import save_tokenizer

THOUGHT = "It may rain.\nI will look."
ANSWER = "Take a coat."
CITY = 'Gent <"9">\né'
CALLS = [("weather", {"city": CITY, "days": 2, "hourly": True, "zip": "9000", "keys": ["a", {"b": 1}]}), ("now", {})]
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "hourly": {"type": "boolean"},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "keys": {"type": "array"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"], "additionalProperties": False}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Tells the weather.", "parameters": PARAMETERS},
    },
    {"type": "function", "function": {"name": "now"}},
]
JSON = json.dumps(CALLS[0][1], ensure_ascii=False)


@dataclass(frozen=True)
class Family:
    template: str
    specials: str
    """Its special tokens, with spaces between them."""
    head: str
    """A call of `weather`, up to its arguments."""
    tail: str
    """The rest of that call, and then one of `now` unless it has `one_call`."""
    thought: str = ""
    """With `{}` for the thought's text. It is empty if the family does not think."""
    answer: str = "{}"
    end: str = "<|eos|>"
    """The token that follows its calls."""
    one_call: bool = False

    @property
    def calls(self):
        return self.head + self.tail


def _template(call, *, tools="{% if tools %}{{ tools | tojson }}{% endif %}", before="", after="", ending=""):
    """`call` writes one call `c` with the function `f`. `before` and `after` are around a message `m`'s content."""
    return (
        tools + "{% for m in messages %}<|bos|>{{ m.role }}\n" + before + "{{ m.content }}" + after
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|eos|>{% endfor %}"
        + "{% if add_generation_prompt %}<|bos|>assistant\n" + ending + "{% endif %}"
    )  # fmt: skip


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


def _parameters(form, true):
    values = {"city": CITY, "days": "2", "hourly": true, "zip": "9000", "keys": '["a", {"b": 1}]'}
    return "".join(form.format(*each, string=str(each[0] in ("city", "zip")).lower()) for each in values.items())


def _deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "▁")


_THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
_HERMES = {
    "head": '<tool_call>\n{"name": "weather", "arguments": ',
    "tail": JSON + '}\n</tool_call>\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
}
_THINKS = "<think>\n{}\n</think>\n\n"
_SHORT_IDS = _refuse("m.role == 'tool' and m.tool_call_id | length != 9")
_DEEPSEEK_TOKENS = _deepseek(
    "<|tool~calls~begin|> <|tool~call~begin|> <|tool~sep|> <|tool~call~end|> <|tool~calls~end|>"
)
_GEMMA = '{city:<|"|>' + CITY + '<|"|>,days:2,hourly:true,zip:<|"|>9000<|"|>,keys:[<|"|>a<|"|>,{b:1}]}'
_GEMMA_ARGUMENTS = "{{ f.name }}{{ '{' }}{% for k, v in f.arguments | items %}{{ k }}:{{ v }}{% endfor %}}"
_HARMONY = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    + _refuse("m.tool_calls and m.content and m.thinking")
    + "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)


def _deepseek_call(call):
    return "{% if loop.first %}" + _deepseek("<|tool~calls~begin|>") + "{% endif %}" + call


FAMILIES = {
    "qwen3": Family(
        _template("<tool_call>\n{{ f | tojson }}\n</tool_call>", before=_THINK, ending=_SWITCH),
        specials="<think> </think> <tool_call> </tool_call>",
        thought=_THINKS,
        **_HERMES,
    ),
    "smollm3": Family(
        _template(
            "",
            tools='{% if xml_tools %}{{ xml_tools }} Use <tool_call>\n{"name": NAME}\n</tool_call>{% endif %}',
            ending=_SWITCH,
        ),
        specials="",
        thought=_THINKS,
        **_HERMES,
    ),
    "gemma3": Family(
        _template(
            "",
            tools="{% for m in messages if m.role != 'system' %}"
            + _refuse("m.role != ['user', 'assistant'][loop.index0 % 2]")
            + "{% endfor %}<start_of_turn>",
        ),
        specials="<start_of_turn>",
        **_HERMES,
    ),
    "llama": Family(
        _template(_refuse("not loop.first") + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        specials="<|python_tag|> <|eom_id|>",
        head='<|python_tag|>{"name": "weather", "parameters": ',
        tail=JSON + "}",
        end="<|eom_id|>",
        one_call=True,
    ),
    "qwen3-coder": Family(
        _template(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}<parameter={{ k }}>\n{{ v }}\n"
            "</parameter>\n{% endfor %}</function>\n</tool_call>",
            before=_THINK,
            ending="<think>\n",
        ),
        specials="<think> </think> <tool_call> </tool_call>",
        thought="{}\n</think>\n\n",
        head="<tool_call>\n<function=weather>\n",
        tail=_parameters("<parameter={}>\n{}\n</parameter>\n", "True")
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm": Family(
        _template(
            "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<arg_key>{{ k }}</arg_key>"
            "<arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
            before=_THINK,
        ),
        specials="<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <|observation|>",
        thought="\n<think>{}</think>\n",
        head="<tool_call>weather\n",
        tail=_parameters("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", "true")
        + "</tool_call>\n<tool_call>now</tool_call>",
        end="<|observation|>",
    ),
    "mistral-old": Family(
        _template("{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ f | tojson }}", before=_SHORT_IDS),
        specials="[TOOL_CALLS]",
        head='[TOOL_CALLS] [{"name": "weather", "arguments": ',
        tail=JSON + ', "id": "a1b2c3d4e"}, {"name": "now", "arguments": {}}]',
    ),
    "mistral-new": Family(
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", before=_SHORT_IDS).replace(
            "{{ m.content }}",
            "{% if m.content is string %}{{ m.content }}{% else %}[THINK]{{ m.content[0].thinking }}[/THINK]"
            "{{ m.content[1].text }}{% endif %}",
        ),
        specials="[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
        thought="[THINK]{}[/THINK]",
        head="[TOOL_CALLS]weather[ARGS]",
        tail=JSON + "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}",
    ),
    "deepseek-r1": Family(
        _template(
            _deepseek_call(
                _deepseek("<|tool~call~begin|>function<|tool~sep|>{{ f.name + '\n```json\n' + f.arguments }}")
            ),
            tools="",
            ending="<think>\n",
        ),
        specials=_DEEPSEEK_TOKENS,
        thought="{}\n</think>\n\n",
        head=_deepseek("<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>weather\n```json\n"),
        tail=JSON
        + _deepseek("\n```<|tool~call~end|>\n<|tool~call~begin|>function<|tool~sep|>now\n```json\n{}\n```")
        + _deepseek("<|tool~call~end|><|tool~calls~end|>"),
    ),
    "deepseek-v3.1": Family(
        _template(_deepseek_call(_deepseek("<|tool~call~begin|>{{ f.name + '<|tool~sep|>' + f.arguments }}"))),
        specials=_DEEPSEEK_TOKENS,
        head=_deepseek("<|tool~calls~begin|><|tool~call~begin|>weather<|tool~sep|>"),
        tail=JSON
        + _deepseek("<|tool~call~end|><|tool~call~begin|>now<|tool~sep|>{}<|tool~call~end|><|tool~calls~end|>"),
    ),
    "deepseek-v3.2": Family(
        _template(
            (
                '{% if loop.first %}<@function_calls>{% endif %}<@invoke name="{{ f.name }}">'
                '{% for k, v in f.arguments | items %}<@parameter name="{{ k }}" string="false">{{ v }}{% endfor %}'
            ).replace("@", _deepseek("|DSML|"))
        ),
        specials=_deepseek("|DSML|"),
        head=_deepseek('<|DSML|function_calls>\n<|DSML|invoke name="weather">\n'),
        tail=_parameters(_deepseek('<|DSML|parameter name="{}" string="{string}">{}</|DSML|parameter>\n'), "true")
        + _deepseek('</|DSML|invoke>\n<|DSML|invoke name="now">\n</|DSML|invoke>\n</|DSML|function_calls>'),
    ),
    "gemma4": Family(
        _template(
            "<|tool_call>call:" + _GEMMA_ARGUMENTS + "<tool_call|>",
            before="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}",
        ),
        specials='<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
        thought="<|channel>thought\n{}\n<channel|>",
        head="<|tool_call>call:weather",
        tail=_GEMMA + "<tool_call|><|tool_call>call:now{}<tool_call|>",
        end="<|tool_response>",
    ),
    "function-gemma": Family(
        _template("<start_function_call>call:" + _GEMMA_ARGUMENTS, before=_refuse("m.role == 'tool' and not m.name")),
        specials="<start_function_call> <end_function_call> <escape> <start_function_response>",
        head="<start_function_call>call:weather",
        tail=_GEMMA.replace('<|"|>', "<escape>")
        + "<end_function_call><start_function_call>call:now{}<end_function_call>",
        end="<start_function_response>",
    ),
    "gpt-oss": Family(
        _HARMONY,
        specials="<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
        head="<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
        tail=JSON,
        end="<|call|>",
        one_call=True,
    ),
}


def save_family(folder, family, template=None):
    """Writes a tokenizer with the family's template and special tokens. Token 0 ends a reply."""
    save_tokenizer(folder, ["<|eos|>", "<|bos|>"])
    backend = Backend.from_file(str(Path(folder, "tokenizer.json")))
    backend.add_special_tokens(family.specials.split())
    backend.save(str(Path(folder, "tokenizer.json")))
    Path(folder, "chat_template.jinja").write_text(template or family.template)
    return Path(folder)


def gather(choices):
    """Joins a whole choice or streamed ones into the reasoning, the content, the calls and the finish reason."""
    reasoning = ""
    content = ""
    calls = []
    for choice in choices:
        message = choice.get("delta") or choice["message"]
        assert message.get("reasoning") == message.get("reasoning_content")
        reasoning += message.get("reasoning") or ""
        content += message.get("content") or ""
        for call in message.get("tool_calls") or ():
            if call.get("id"):
                calls.append((call["function"]["name"], ""))
            assert call.get("index", len(calls) - 1) == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + call["function"]["arguments"])
    return reasoning, content, calls, choices[-1]["finish_reason"]


class Puppet:
    """All of a server but the model: a test dictates the tokens of each reply."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self._processor = InputProcessor(ModelInfo("tiny", 100_000, "f"), self.tokenizer, frozenset({0}), True)

    def prepare(self, request):
        return self._processor.prepare(request, PageTable(PagePool(1), 16))

    def start(self, **fields):
        """Returns the body of a chat request with these fields, and its sequence."""
        body = ChatBody.parse(json.dumps({"messages": [{"role": "user", "content": "Rain?"}]} | fields).encode())
        (request,) = body.to_requests("id", origin=None)
        return body, self.prepare(request)

    def reply(self, text, **fields):
        """Returns `gather`'s result for a model that writes `text`. It must be the same streamed and whole."""
        results = []
        for stream in (True, False):
            body, sequence = self.start(stream=stream, **fields)
            choice = make_choice(body, 0, with_logprobs=False)
            choices = []
            for token in self.tokenizer.encode(text):
                assert not sequence.finish_reason
                sequence.extend([token])
                choice.add(sequence.take_chunk())
                if stream or sequence.finish_reason:
                    choices += filter(None, [choice.take()])
            assert sequence.finish_reason
            results.append(gather(choices))
        assert results[0] == results[1]
        return results[0]

    def prompt(self, **fields):
        return self.tokenizer.decode(self.start(**fields)[1].tokens)
