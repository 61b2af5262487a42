"""A chat as a Markdown document."""

from binascii import b2a_base64
from io import BytesIO

from fireside.cli.fences import close_fences, enclose
from fireside.cli.history.chats import Chat
from fireside.templates.conversation import Image

HEADINGS = {"user": "You", "assistant": "Assistant"}


def transcript(chat: Chat, *, thoughts: bool = True, images: bool = True) -> str:
    about = f"Chat {chat.id} with {chat.model}"
    blocks = [f"# {chat.title}", about] if chat.title else [f"# {about}"]
    if chat.system:
        blocks += ["## System", chat.system]
    speaker = ""
    for message in chat.messages:
        if message.role == "tool":
            blocks += [f"Result of {message.name}:", enclose(message.text)]
            continue
        if message.role != speaker:
            speaker = message.role
            blocks.append(f"## {HEADINGS[speaker]}")
        if thoughts and (thought := message.thinking.strip()):
            blocks.append(f"<details><summary>Thought</summary>\n\n{thought}\n\n</details>")
        for part in message.content:
            if isinstance(part, str):
                # A reply that was stopped inside a code block would swallow the rest.
                blocks.append(close_fences(part.rstrip()))
            else:
                blocks.append(f"![image]({_data_url(part)})" if images else "[image]")
        for call in message.calls:
            blocks += [f"Call of {call.name}:", enclose(call.arguments, "json")]
    return "\n\n".join(blocks) + "\n"


def _data_url(image: Image) -> str:
    import PIL.Image
    from pi_heif import register_heif_opener

    register_heif_opener()
    kind = PIL.Image.open(BytesIO(image.data)).get_format_mimetype()
    return f"data:{kind};base64,{b2a_base64(image.data, newline=False).decode()}"
