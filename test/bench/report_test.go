package bench

import (
	"encoding/xml"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

const (
	pageFile, chartFile = "performance.md", "performance.svg"

	beginMark = "<!-- begin: written by make bench -->"
	endMark   = "<!-- end: written by make bench -->"

	absent = "-"
)

// report is the outcome of a run.
type report struct {
	plan    plan
	machine machine
	results results
}

// complete reports whether every scenario ran for every contender, which a -run
// pattern can prevent.
func (r report) complete() bool {
	first := map[scenario]row{
		emptyScenario: {addRunning, 0}, containersScenario: {addRunning, r.plan.containers[0]}, portsScenario: {addPorts, r.plan.ports[0]},
		parallelScenario: {burst, r.plan.parallel}, conntrackScenario: {addFlows, r.plan.flows},
	}
	for _, s := range r.plan.scenarios {
		for _, c := range r.plan.contenders {
			if _, found := r.results.find(c, first[s]); !found {
				return false
			}
		}
	}
	return true
}

func (r report) markdown() string {
	header := []string{""}
	for _, c := range r.plan.contenders {
		header = append(header, c.title())
	}
	figures := [][]string{header}
	for _, row := range r.results.rows() {
		line := []string{row.title()}
		for _, c := range r.plan.contenders {
			text := absent
			if f, found := r.results.find(c, row); found {
				text = f.cell()
			}
			line = append(line, text)
		}
		figures = append(figures, line)
	}
	verdicts := [][]string{{"", "Target", "Measured", "Verdict"}}
	for _, t := range targets {
		verdicts = append(verdicts, append([]string{t.text}, t.judge(r.results)...))
	}
	legend := "Medians, with the number of samples in brackets; memory is the highest sample. A dash was not measured."
	if netavarkPath() == "" {
		legend += "\nnetavark is left out, because `NETAVARK` did not name a binary."
	}
	return strings.Join([]string{
		"## Results", legend, table(figures),
		"## Targets", "Each ratio is between two figures of the table above.", table(verdicts),
		"## This run", r.conditions(),
	}, "\n\n")
}

func (r report) conditions() string {
	return fmt.Sprintf(`- Hardware: %s.
- Kernel: %s.
- Versions: %s.
- Samples: up to %d a figure on one host, and no new one after %g s. A sample of the connection rate lasts %d ms.
- The rows for 0 containers pool %d rounds, in which the contenders take turns. The others have one.
- The conntrack table holds %d entries, unless the row says otherwise.
- The stock chain and netavark stop at %d containers. They and the floor stop at %d ports.`,
		r.machine.hardware, r.machine.kernel, r.machine.software, r.plan.samples, r.plan.budget.Seconds(), r.plan.window.Milliseconds(),
		r.plan.rounds, usualFlows, busyHost, slowPorts)
}

// table pads its columns, so that it can be read in a terminal too.
func table(lines [][]string) string {
	widths := make([]int, len(lines[0]))
	for _, line := range lines {
		for i, text := range line {
			widths[i] = max(widths[i], len(text), 3)
		}
	}
	rule := []string{strings.Repeat("-", widths[0])}
	for _, width := range widths[1:] {
		rule = append(rule, strings.Repeat("-", width-1)+":")
	}
	var out strings.Builder
	for _, line := range slices.Insert(lines, 1, rule) {
		fmt.Fprintf(&out, "| %-*s |", widths[0], line[0])
		for i, text := range line[1:] {
			fmt.Fprintf(&out, " %*s |", widths[i+1], text)
		}
		out.WriteString("\n")
	}
	return strings.TrimSuffix(out.String(), "\n")
}

// publish rewrites the marked region of the page in dir, and the chart beside it.
func (r report) publish(dir string) error {
	path := filepath.Join(dir, pageFile)
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(page), beginMark)
	_, after, found := strings.Cut(rest, endMark)
	if !found {
		return fmt.Errorf("%s needs a line %s and then a line %s", path, beginMark, endMark)
	}
	image := "![Bar charts of the main rows of the table below](" + chartFile + ")"
	text := before + strings.Join([]string{beginMark, image, r.markdown(), endMark}, "\n\n") + after
	return errors.Join(os.WriteFile(filepath.Join(dir, chartFile), []byte(r.chart()), 0o644), os.WriteFile(path, []byte(text), 0o644))
}

// checkReport publishes to a copy of the real page.
func checkReport(t *testing.T, r report) {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	read := func(dir, name string) string {
		t.Helper()
		data, err := os.ReadFile(filepath.Join(dir, name))
		must(err)
		return string(data)
	}
	if !r.complete() {
		t.Fatalf("figures are missing:\n%s", r.markdown())
	}
	dir, original := t.TempDir(), read(filepath.Join(lab.Root(), "docs"), pageFile)
	must(os.WriteFile(filepath.Join(dir, pageFile), []byte(original), 0o600))
	must(errors.Join(r.publish(dir), r.publish(dir)))

	page := read(dir, pageFile)
	before, _, _ := strings.Cut(original, beginMark)
	_, after, _ := strings.Cut(original, endMark)
	if !strings.HasPrefix(page, before) || !strings.HasSuffix(page, after) || strings.Count(page, "## Results") != 1 {
		t.Errorf("publishing did not replace just the marked region:\n%s", page)
	}
	var chart struct {
		Texts []string `xml:"g>text"`
	}
	must(xml.Unmarshal([]byte(read(dir, chartFile)), &chart))
	for _, f := range r.results {
		_, line, _ := strings.Cut(page, "| "+f.Row.title())
		if line, _, _ = strings.Cut(line, "\n"); f.value() <= 0 || !strings.Contains(line, " "+f.cell()+" |") {
			t.Errorf("%s: the row %q is %q, want a positive %s in it", f.Contender, f.Row.title(), line, f.cell())
		}
		if slices.Contains(r.charted(), f.Row) && !slices.Contains(chart.Texts, barLabel(f)) {
			t.Errorf("%s: the chart lacks %s for %q", f.Contender, barLabel(f), f.Row.label())
		}
	}
}
