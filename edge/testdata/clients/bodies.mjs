// Posts a file, and writes the response's body to stdout. See bodies_test.go.
import { once } from 'node:events'
import { createReadStream } from 'node:fs'
import http2 from 'node:http2'
import https from 'node:https'
import { pipeline } from 'node:stream/promises'

const [how, edge, url, file, executablePath] = process.argv.slice(2)
const { host: name, pathname: path } = new URL(url)

async function overHTTP1() {
  const request = https.request(`https://${edge}${path}`, { method: 'POST', servername: name, headers: { host: name } })
  const [[response]] = await Promise.all([once(request, 'response'), pipeline(createReadStream(file), request)])
  await pipeline(response, process.stdout)
}

async function overHTTP2() {
  const session = http2.connect(`https://${edge}`, { servername: name })
  const stream = session.request({ ':method': 'POST', ':path': path, ':authority': name })
  await pipeline(createReadStream(file), stream, process.stdout)
  session.close()
}

// The page fetches the file from the app and posts it back. Only the digest of the answer leaves the browser.
async function inChromium() {
  const { chromium } = await import('playwright-core')
  const browser = await chromium.launch({
    executablePath,
    args: [`--host-resolver-rules=MAP *.test ${edge}, MAP * ~NOTFOUND`, '--disable-quic', '--disable-gpu', '--no-proxy-server'],
  })
  try {
    const page = await browser.newPage({ ignoreHTTPSErrors: true })
    await page.goto(`https://${name}/page`, { timeout: 0 })
    const digest = await page.evaluate(async () => {
      const body = await (await fetch('/file')).arrayBuffer()
      const answer = await (await fetch('/', { method: 'POST', body })).arrayBuffer()
      return [...new Uint8Array(await crypto.subtle.digest('SHA-256', answer))]
    })
    process.stdout.write(Buffer.from(digest))
  } finally {
    await browser.close()
  }
}

await { http1: overHTTP1, http2: overHTTP2, chromium: inChromium }[how]()
