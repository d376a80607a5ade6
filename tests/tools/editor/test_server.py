"""`phobos lsp` in a process of its own, through a real client."""

import asyncio
import sys

import pytest

lsp = pytest.importorskip("lsprotocol.types")
LanguageClient = pytest.importorskip("pygls.lsp.client").LanguageClient

URI = "file:///kernels/product.ph"
FILE = lsp.TextDocumentIdentifier(URI)
SOURCE = """\
kernel product(A: tensor<f16>[M, 64], B: tensor<f16>[64, 64], C: tensor<f16>[M, 64]) {
  let m = ctx.block.x * 64
  let total = dot(A[m :+ 64, :], B[:, :])
  print("\U0001f680", m); C[m :+ 64, :] = relu(total)
}
"""
WRONG = SOURCE.replace("relu(", "rellu(").replace("* 64", "* 64\n  let x = exp(1, 2)").replace("\n", "\r\n")


async def session():
    client, published = LanguageClient("tests", "1"), asyncio.Queue()
    client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: published.put_nowait(params))
    await client.start_io(sys.executable, "-m", "phobos", "lsp", "--chip", "sm_80")
    await client.initialize_async(lsp.InitializeParams(lsp.ClientCapabilities()))
    client.initialized(lsp.InitializedParams())

    async def change(version, text):
        document = lsp.VersionedTextDocumentIdentifier(version, URI)
        changes = [lsp.TextDocumentContentChangeWholeDocument(text)]
        client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, changes))
        while (params := await published.get()).version != version:
            pass
        return params.diagnostics

    client.text_document_did_open(lsp.DidOpenTextDocumentParams(lsp.TextDocumentItem(URI, "phobos", 1, WRONG)))
    first, second = (await published.get()).diagnostics
    assert first.range.start.line == 2 and "takes 1 argument" in first.message
    # The rocket is one character, and two of UTF-16's units.
    assert second.range == lsp.Range(lsp.Position(4, 34), lsp.Position(4, 39))

    asked = lsp.CodeActionParams(FILE, second.range, lsp.CodeActionContext([second]))
    (action,) = await client.text_document_code_action_async(asked)
    assert list(action.edit.changes[URI]) == [lsp.TextEdit(second.range, "relu")]

    for version, text in enumerate([SOURCE[:70], SOURCE[:130], "(" * 5000, "\0\ufeff@"], 2):
        assert await change(version, text)
        await client.text_document_hover_async(lsp.HoverParams(FILE, lsp.Position(2, 500)))
    assert not await change(10, SOURCE)

    at_total = lsp.Position(3, 41)
    hover = await client.text_document_hover_async(lsp.HoverParams(FILE, at_total))
    assert "total: tile<f32>[64, 64]" in hover.contents.value
    place = await client.text_document_definition_async(lsp.DefinitionParams(FILE, at_total))
    assert (place.uri, place.range.start) == (URI, lsp.Position(2, 6))
    offered = await client.text_document_completion_async(lsp.CompletionParams(FILE, at_total))
    assert "max(x, 0)" in next(item for item in offered if item.label == "relu").documentation.value
    everything = lsp.Range(lsp.Position(0, 0), lsp.Position(5, 0))
    hints = await client.text_document_inlay_hint_async(lsp.InlayHintParams(FILE, everything))
    assert next(hint for hint in hints if hint.position.line == 2).label.startswith("dot: mma.sync")

    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()


def test_a_session():
    asyncio.run(asyncio.wait_for(session(), 120))
