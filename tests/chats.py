"""Chat templates in the manner of well-known ones, and a tokenizer for them."""

import tokenizers
import transformers

LLAMA = """{{ bos_token }}{% for m in messages %}
<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end|>{{ '\n\n' }}
{%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom|>
{%- elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>
{%- else %}{{ m.content | trim }}<|eot|>{% endif %}
{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|end|>{{ '\n\n' }}{% endif %}"""

# Replies before the user's last question lose their reasoning. Those after it get an empty one if they have none.
QWEN = """{% set last = namespace(at=0) %}
{% for m in messages %}{% if m.role == 'user' and not m.content.endswith('</result>') %}{% set last.at = loop.index %}
{% endif %}{% endfor %}
{% if tools %}<|start|>system{{ '\n' }}{{ tools | tojson }}<|eot|>{{ '\n' }}{% endif %}
{% for m in messages %}
{% if m.role == 'assistant' %}
{% set thought, _, answer = m.content.rpartition('</think>') %}
<|start|>assistant{{ '\n' }}
{%- if loop.index > last.at %}<think>{{ '\n' + thought.replace('<think>', '').strip() + '\n' }}</think>{% endif %}
{{- answer.lstrip() }}{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}</call>{% endfor %}
{% elif m.role == 'tool' %}<|start|>user{{ '\n' }}<result>{{ m.content }}</result>
{%- else %}<|start|>{{ m.role + '\n' + m.content }}{% endif %}
<|eot|>{{ '\n' }}
{%- endfor %}
{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% if thinks %}<think>{{ '\n' }}{% endif %}{% endif %}"""

# There is no generation prompt, and the system message goes into the user's last.
MISTRAL = """{{ bos_token }}{% set asked = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}
{% if m.role == 'user' %}[INST] {% if m is sameas asked[-1] and messages[0].role == 'system' %}
{{ messages[0].content + ' ' }}{% endif %}{{ m.content }}[/INST]
{%- elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function.name + eos_token }}
{%- elif m.role == 'tool' %}[RESULT]{{ m.content }} of {{ m.tool_call_id }}[/RESULT]
{%- elif m.role == 'assistant' %} {{ m.content + eos_token }}{% endif %}
{% endfor %}"""

CHATML = """{% for m in messages if m.role != 'tool' %}<|start|>{{ m.role + '\n' }}
{%- if m.role == 'assistant' %}{% generation %}{{ m.content }}<|eot|>{% endgeneration %}
{% else %}{{ m.content }}<|eot|>{% endif %}{{ '\n' }}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% endif %}"""

PLAIN = """{% for m in messages %}### {{ m.role }}: {{ m.content + '\n\n' }}{% endfor %}
{% if add_generation_prompt %}### assistant:{% endif %}"""

SWITCHED = """{% set quiet = '<think></think>' if '/no_think' in messages[0].content else '' %}{% for m in messages %}
{{ m.role }}: {{ quiet if m.role == 'assistant' }}{{ m.content.replace('/no_think', '') | trim }}<|eot|>{% endfor %}
{% if add_generation_prompt %}assistant: {{ quiet }}{% endif %}"""

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>", "<|eot|>", "<|eom|>", "<think>", "</think>", "[INST]", "[/INST]"]


def save_tokenizer(folder, template=None):
    """Bytes, and " y" as one token. It writes BOS itself, and its pad token is its EOS."""
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġy"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, [("Ġ", "y")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(words))])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return folder


def said(*contents):
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
