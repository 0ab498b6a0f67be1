// Measures the page's time to first drawing, and the longest time that it blocks the browser's main thread.
import { launchBrowser, searchGraph, waitForDrawing } from '../../support/browser.mjs';
import { measureMilliseconds, measureMinimum, runWithServer, saveModel, uploadModel } from '../harness.mjs';
import { makeTransformer } from '../models.mjs';

function watchPauses() {
  window.longestPause = 0;
  let last = performance.now();
  setInterval(() => {
    window.longestPause = Math.max(window.longestPause, performance.now() - last);
    last = performance.now();
  });
}

async function measurePage(browser, server) {
  const page = await browser.newPage();
  await page.addInitScript(watchPauses);
  const measureViewLoad = async (view) => {
    await page.goto('about:blank');
    return measureMilliseconds(() => page.goto(`${server.url}/#/graphs/g${view}`).then(() => waitForDrawing(page)));
  };
  const row = { 'first picture ms': await measureMinimum(3, () => measureViewLoad('?version=1')) };
  row['find a node ms'] = await measureMilliseconds(() =>
    searchGraph(page, 'Softmax').then(() => page.locator('.box.selected').waitFor()),
  );
  row['longest pause ms'] = await page.evaluate(() => window.longestPause);
  row['diff of simplify ms'] = await measureViewLoad('/diff');
  await page.close();
  return row;
}

export default async () => {
  const [browser, rows] = [await launchBrowser(), []];
  try {
    for (const nodes of [2000, 20000, 200000])
      await runWithServer(async (server) => {
        await uploadModel(server, saveModel('page', makeTransformer(nodes, 8)));
        await server.runPasses('g', 'simplify');
        rows.push({ nodes, ...(await measurePage(browser, server)) });
      });
  } finally {
    await browser.close();
  }
  return rows;
};
