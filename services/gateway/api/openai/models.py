"""The request bodies of Completions, Chat Completions and the tokeniser's routes."""

from typing import Annotated, Any

from msgspec import Meta

from splitfire.chat.tools.calls import MAX_TOOLS
from splitfire.services.gateway.api.history import Parts
from splitfire.services.gateway.api.sampling_fields import MaxTokens, SamplingFields, TokensOrNoLimit, TopCount
from splitfire.services.gateway.api.validation import Json, Model
from splitfire.services.gateway.params import MAX_MESSAGES, MAX_PARTS


class Function(Model):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(Model):
    type: str | None = None
    function: Function | None = None


ChatTools = Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)]


class AllowedChatTools(Model):
    mode: str | None = None
    tools: ChatTools | None = None


class ChatToolChoice(AllowedChatTools):
    """One function, or with the type `allowed_tools`, several."""

    type: str | None = None
    function: Function | None = None
    allowed_tools: AllowedChatTools | None = None


class CalledFunction(Model):
    name: str
    arguments: str | Json | None = None


class CalledCustomTool(Model):
    name: str
    input: str


class ChatToolCall(Model):
    id: str | None = None
    type: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class ChatMessage(Model):
    role: str
    content: str | Parts | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[ChatToolCall], Meta(max_length=MAX_PARTS)] | None = None
    function_call: CalledFunction | None = None
    refusal: str | None = None
    audio: Json | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tools: ChatTools | None = None


ChatMessages = Annotated[list[ChatMessage], Meta(max_length=MAX_MESSAGES)]


class ReasoningSwitch(Model):
    effort: str | float | None = None
    enabled: bool | None = None


class StreamOptions(Model):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoiceFields(SamplingFields, kw_only=True):
    """The fields of both routes that answer with choices."""

    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    n_predict: TokensOrNoLimit | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool | None = None
    return_prompt_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    add_special_tokens: bool | None = None


class CompletionRequest(ChoiceFields, kw_only=True):
    prompt: Annotated[str | list[Any], Meta(description="A text, token ids, or an array of either.")]
    logprobs: TopCount | bool | None = None  # some clients send this route a chat's true or false


class ChatRequest(ChoiceFields, kw_only=True):
    messages: ChatMessages
    tools: ChatTools | None = None
    tool_choice: str | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | float | None = None
    reasoning: ReasoningSwitch | bool | None = None
    documents: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    return_prompt_text: bool | None = None


class TokenizeRequest(Model):
    """A prompt, or `messages` with a ChatRequest's other fields. The last three fields are llama.cpp's form."""

    model: str | None = None
    prompt: str | None = None
    messages: ChatMessages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    content: str | None = None
    add_special: bool | None = None
    with_pieces: bool | None = None


class DetokenizeRequest(Model):
    tokens: Annotated[list[Any], Meta(extra_json_schema={"items": {"type": "integer"}})]
    model: str | None = None
    skip_special_tokens: bool | None = None
