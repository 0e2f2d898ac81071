// Signs in to a private sandbox, by its id, by its app and in a frame. See site_test.go.
import assert from 'node:assert/strict'
import { chromium } from 'playwright-core'

const [executablePath, web, site] = process.argv.slice(2)
const browser = await chromium.launch({
  executablePath,
  args: ['--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND', '--ignore-certificate-errors', '--disable-quic', '--disable-gpu', '--no-proxy-server'],
})

async function signIn(frame, name) {
  await frame.getByLabel('Name').fill(name)
  await frame.getByLabel('Password').fill('secret')
  await frame.getByRole('button').click()
  return frame.locator('pre').textContent()
}

try {
  const page = await browser.newPage()
  page.setDefaultTimeout(90_000)
  await page.goto(`${web}/deep/a%20b?z=1&a=2`)
  assert.equal(await signIn(page, 'ann'), 'ann at /deep/a%20b?z=1&a=2')
  assert.equal(page.url(), `${web}/deep/a%20b?z=1&a=2`)
  assert.equal(await (await page.goto(`${web}/again`)).text(), 'ann at /again')

  await page.goto(`${web.replace('-web.', '-shop.')}/cart`)
  assert.equal(await signIn(page, 'bob'), 'bob at /cart')

  await page.goto(`${site}/ide`)
  assert.equal(await signIn(page.frameLocator('iframe'), 'cy'), 'cy at /framed?x=1')
  console.log('done')
} finally {
  await browser.close()
}
process.exit()
