package doctor

import (
	"bytes"
	"encoding/json"
	"testing"

	"nomad-bridge-cni/internal/core/survey"
)

type testRow struct {
	Name string `json:"name"`
}

func (r testRow) Cells() []string { return []string{r.Name} }

func (testRow) Failed() bool { return false }

func TestReportAsJSON(t *testing.T) {
	for name, c := range map[string]struct {
		report Report
		want   string
	}{
		"nothing asked for": {
			Report{Findings: []survey.Finding{}, Conflists: 2, Running: 3},
			`{"findings":[],"conflists":2,"running":3}`,
		},
		"a probe of no containers": {
			Report{Findings: []survey.Finding{}, Probes: []Probed{}},
			`{"findings":[],"probes":[],"conflists":0,"running":0}`,
		},
		"a fix, and the parts of features": {
			Report{
				Findings: []survey.Finding{{Severity: survey.Error, Code: "c", Cause: "why", Fix: "a && b >>c"}},
				Tables:   []survey.Table{{Key: "things", Rows: []survey.Row{testRow{"x"}}}},
				Notes:    []survey.Note{{Key: "place", Value: "/opt", Sentence: "It is in /opt."}},
			},
			`{"findings":[{"severity":"error","code":"c","cause":"why","fix":"a && b >>c"}],` +
				`"things":[{"name":"x"}],"conflists":0,"running":0,"place":"/opt"}`,
		},
	} {
		var got bytes.Buffer
		encoder := json.NewEncoder(&got)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(&c.report); err != nil || got.String() != c.want+"\n" {
			t.Errorf("%s: got %s (%v), want %s", name, &got, err, c.want)
		}
	}
}
