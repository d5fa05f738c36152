package inspect

import (
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

func TestJobNamesStayTextInGraphs(t *testing.T) {
	job := model.Job{Namespace: "dev", ID: "a\"]<b>\n\\`"}
	g := View{Evaluator: (&spec.Policy{}).In(spec.Realm{Members: []spec.Member{{Job: job}}}, nil)}.graph()
	for text, want := range map[string]string{
		g.mermaid(): `n0["dev/a#34;#93;#60;b#62;#92;n#92;#96;"]`,
		g.dot():     `n0 [label="dev/a\"]<b>\\n\\` + "`" + `"];`,
	} {
		if !strings.Contains(text, "\n    "+want+"\n") {
			t.Errorf("%s is missing from:\n%s", want, text)
		}
	}
}
