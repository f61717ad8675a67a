"""The request body of /v1/responses, and the items of its input."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from splitfire.chat.tools.calls import MAX_TOOLS
from splitfire.services.gateway.api.history import Parts
from splitfire.services.gateway.api.sampling_fields import MaxTokens, SamplingFields, TopCount
from splitfire.services.gateway.api.structured import OutputFormat
from splitfire.services.gateway.api.validation import Json, Model, any_of
from splitfire.services.gateway.params import MAX_MESSAGES, MAX_PARTS


class FunctionTool(Model):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomToolFormat(Model):
    definition: str | None = None


class CustomTool(Model):
    """A tool that takes free text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: CustomToolFormat | None = None


Tools = Annotated[list[Annotated[Json, any_of(FunctionTool, CustomTool)]], Meta(max_length=MAX_TOOLS)]


class ToolNamespace(Model):
    type: Literal["namespace"]
    name: str
    tools: Tools | None = None


class ToolName(Model):
    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Model):
    mode: str | None = None
    tools: Annotated[list[ToolName], Meta(max_length=MAX_TOOLS)] | None = None


class ResponsesToolChoice(AllowedTools, kw_only=True):
    """One tool, or with the type `allowed_tools`, several."""

    type: str
    name: str | None = None
    namespace: str | None = None
    allowed_tools: AllowedTools | None = None


class ItemHead(Model):
    type: str | None = None
    id: Any = None


class MessageItem(Model):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts


class FunctionCallItem(Model):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomToolCallItem(Model):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class CallOutputItem(Model):
    type: Literal["function_call_output", "custom_tool_call_output"]
    output: str | Parts
    call_id: str | None = None


class ReasoningText(Model):
    text: str


class ReasoningItem(Model):
    type: Literal["reasoning"]
    content: Annotated[list[ReasoningText], Meta(max_length=MAX_PARTS)] | None = None
    summary: Annotated[list[ReasoningText], Meta(max_length=MAX_PARTS)] | None = None


class ToolsItem(Model):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Tools | None = None


class ItemReference(Model):
    """An item of a stored response's output."""

    id: str


Item = Annotated[
    Json,
    any_of(MessageItem, FunctionCallItem, CustomToolCallItem, CallOutputItem, ReasoningItem, ToolsItem, ItemReference),
]


class ReasoningSettings(Model):
    effort: str | None = None


class TextSettings(Model):
    format: OutputFormat | None = None


class ResponsesRequest(SamplingFields, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: MaxTokens | None = None
    tools: Tools | None = None
    tool_choice: str | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningSettings | None = None
    text: TextSettings | None = None
    include: Annotated[list[str], Meta(max_length=MAX_PARTS)] | None = None
    top_logprobs: TopCount | None = None
    metadata: Any = None
    chat_template_kwargs: Json | None = None
