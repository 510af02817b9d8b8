"use strict";
const getElement = (id) => document.getElementById(id);
const queryAll = (selector) => [...document.querySelectorAll(selector)];
const { classIndices, capsules, decoder } = JSON.parse(getElement("script-data").textContent);
let exampleIndex, iterationIndex;

function applyDense(layer, inputs) {
  layer.kernel ??= Int8Array.from(atob(layer.weights), (character) => character.charCodeAt(0));
  const { kernel, scale, bias } = layer;
  return Float32Array.from(bias, (offset, unit) => {
    let sum = 0;
    for (let index = 0; index < inputs.length; index++) sum += kernel[unit * inputs.length + index] * inputs[index];
    return sum * scale[unit] + offset;
  });
}

function decodeCapsule(capsule) {
  let values = applyDense(decoder.firstLayerByClass[classIndices[exampleIndex]], capsule);
  for (const layer of decoder.remainingLayers) values = applyDense(layer, values.map((value) => Math.max(value, 0)));
  return values.map((value) => 1 / (1 + Math.exp(-value)));
}

function renderImage(context, values, [height, width, channelCount]) {
  Object.assign(context.canvas, { width, height });
  const image = context.createImageData(width, height);
  image.data.forEach((_, index) => {
    const [pixel, channel] = [index >> 2, index % 4];
    image.data[index] = channel === 3 ? 255 : 255 * values[pixel * channelCount + (channel % channelCount)];
  });
  context.putImageData(image, 0, 0);
}

function renderChart(values, [length, channelCount], { x: [left, right], y: [bottom, top], baseline, hiddenIndices }) {
  queryAll("#reconstruction .line").forEach((line, channel) => {
    const commands = Array.from({ length }, (_, index) => {
      if (hiddenIndices.includes(index)) return "";
      const x = left + ((right - left) * index) / Math.max(length - 1, 1);
      const y = bottom + (top - bottom) * values[index * channelCount + channel];
      return baseline === null ? `${index ? "L" : "M"}${x} ${y}` : `M${x} ${baseline}V${y}`;
    });
    line.setAttribute("d", commands.join(""));
  });
}

function renderReconstruction() {
  const sliders = queryAll("#sliders input");
  const values = decodeCapsule(capsules[exampleIndex].map((value, index) => value + sliders[index].valueAsNumber));
  if (decoder.axes) renderChart(values, decoder.shape, decoder.axes);
  else renderImage(getElement("reconstruction").getContext("2d"), values, decoder.shape);
}

function renderSliderValues() {
  if (getElement("rotation")) showMatchingElements("rotation", getElement("rotation").value);
  if (decoder) renderReconstruction();
}

function resetSliders() {
  for (const slider of queryAll("#sliders input")) slider.value = 0;
  renderReconstruction();
}

function showMatchingElements(dataKey, value) {
  for (const element of queryAll(`[data-${dataKey}]`)) element.hidden = element.dataset[dataKey] !== String(value);
}

// The buttons use aria-disabled, because a button with the disabled attribute loses keyboard focus.
function showIteration(requestedIndex) {
  const panels = queryAll(`[data-example="${exampleIndex}"] [data-iteration]`);
  iterationIndex = Math.min(Math.max(requestedIndex, 0), panels.length - 1);
  showMatchingElements("iteration", iterationIndex);
  getElement("iteration").value = panels[iterationIndex].dataset.title;
  getElement("back").setAttribute("aria-disabled", iterationIndex === 0);
  getElement("next").setAttribute("aria-disabled", iterationIndex === panels.length - 1);
}

function selectExample(selectedIndex) {
  exampleIndex = selectedIndex;
  queryAll("#examples button").forEach((button, index) => button.setAttribute("aria-pressed", index === selectedIndex));
  showMatchingElements("example", selectedIndex);
  showIteration(0);
  if (decoder) resetSliders();
}

queryAll("#examples button").forEach((button, index) => (button.onclick = () => selectExample(index)));
getElement("back").onclick = () => showIteration(iterationIndex - 1);
getElement("next").onclick = () => showIteration(iterationIndex + 1);
// A browser may restore the sliders after a navigation without an input event. It does so by "pageshow", or just after.
addEventListener("input", renderSliderValues);
addEventListener("pageshow", () => setTimeout(renderSliderValues));
getElement("reset")?.addEventListener("click", resetSliders);
selectExample(0);
