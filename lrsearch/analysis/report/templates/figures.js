// Plotly's toolbar would otherwise offer to upload the figure to its makers.
const config = { responsive: true, displaylogo: false, showSendToCloud: false };

for (const section of document.querySelectorAll("section.figure")) {
  const figures = JSON.parse(section.querySelector("script").textContent);
  const plot = section.querySelector(".plot");
  const choice = section.querySelector("select");
  const draw = () => {
    const { data, layout } = figures[choice ? choice.selectedIndex : 0];
    plot.style.height = `${layout.height}px`;
    Plotly.newPlot(plot, data, layout, config);
  };
  choice?.addEventListener("change", draw);
  setTimeout(draw); // one at a time, so that the verdict can be read meanwhile
}
