package bench

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

const (
	margin, panelWidth     = 20, 410
	nameWidth, longestBar  = 116, 210
	titleHeight, barHeight = 26, 22

	// The chart brings its own background, since a page's theme need not be the one
	// that the media query sees.
	chartStyle = `<style>
text{font-size:13px;font-family:system-ui,"Segoe UI",Helvetica,Arial,sans-serif;fill:#1f2328}
.title{font-weight:bold}.card{fill:#f6f8fa;stroke:#d1d9e0}
.stock,.netavark,.floor{fill:#8c959f}.iptables,.nftables{fill:#6cb0f0}.builtin-iptables,.builtin-nftables,.routed{fill:#1f6feb}
@media (prefers-color-scheme:dark){text{fill:#e6edf3}.card{fill:#161b22;stroke:#3d444d}}
</style>`
)

// charted returns the rows that get a panel, each at the largest size that every
// contender may reach.
func (r report) charted() []row {
	upTo := func(sizes []int, limit int) int {
		beyond, _ := slices.BinarySearch(sizes, limit+1)
		return sizes[max(beyond-1, 0)]
	}
	most := upTo(r.plan.containers, busyHost)
	return []row{
		{addRunning, 0},
		{addRunning, most},
		{delRunning, 0},
		{delRunning, most},
		{addPorts, upTo(r.plan.ports, slowPorts)},
		{burst, r.plan.parallel},
	}
}

func barLabel(f figure) string { return rounded(f.value()) + " " + f.Row.unit() }

// chart draws two columns of panels. Each has its own linear scale from zero.
func (r report) chart() string {
	rows := r.charted()
	panelHeight := titleHeight + barHeight*len(r.plan.contenders) + margin
	width, height := 2*(margin+panelWidth), 2*margin+panelHeight*((len(rows)+1)/2)+10
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img">
<title>Time of whole calls, by contender</title>
%[3]s
<rect class="card" x="0.5" y="0.5" width="%[4]d" height="%[5]d" rx="8"/>
<text x="%[6]d" y="%[7]d">Shorter is better. Each panel has its own scale.</text>
`, width, height, chartStyle, width-1, height-1, margin, height-margin+2)
	for i, row := range rows {
		fmt.Fprintf(&svg, "<g transform=\"translate(%d %d)\">\n%s</g>\n", margin+i%2*panelWidth, margin+i/2*panelHeight, r.panel(row))
	}
	return svg.String() + "</svg>\n"
}

func (r report) panel(row row) string {
	var figures []figure
	var largest float64
	for _, c := range r.plan.contenders {
		if f, found := r.results.find(c, row); found {
			figures, largest = append(figures, f), max(largest, f.value())
		}
	}
	var svg strings.Builder
	fmt.Fprintf(&svg, "<text class=\"title\" y=\"14\">%s</text>\n", html.EscapeString(row.label()))
	for i, f := range figures {
		y, length := titleHeight+i*barHeight, max(1, longestBar*f.value()/largest)
		fmt.Fprintf(&svg, `<text y="%[1]d">%[2]s</text><rect class="%[3]s" x="%[4]d" y="%[5]d" width="%.1[6]f" height="16"/><text x="%.1[7]f" y="%[1]d">%[8]s</text>`+"\n",
			y+13, f.Contender.title(), f.Contender, nameWidth, y, length, nameWidth+length+6, barLabel(f))
	}
	return svg.String()
}
