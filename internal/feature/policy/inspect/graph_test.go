package inspect

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

func TestJobNamesStayTextInGraphs(t *testing.T) {
	job := model.Job{Namespace: "dev", ID: "a\"]<b>\n\\`"}
	g := View{Evaluator: (&spec.Policy{}).In(spec.Realm{Members: []spec.Member{{Job: job}}}, nil)}.graph(t.Context())
	for format, want := range map[string]string{
		"mermaid": `n0["dev/a#34;#93;#60;b#62;#92;n#92;#96;"]`,
		"dot":     `n0 [label="dev/a\"]<b>\\n\\` + "`" + `"];`,
	} {
		var text strings.Builder
		language, _ := notationNamed(format, "policy")
		if err := language.draw(&text, g.groups, g.edges); err != nil || !strings.Contains(text.String(), "\n    "+want+"\n") {
			t.Errorf("%s is missing from:\n%s\n%v", want, &text, err)
		}
	}

	var text strings.Builder
	if err := (Commands{Program: &command.Program{Process: command.Process{Stdout: &text}}}).printGraph(g, nil); err != nil {
		t.Fatal(err)
	}
	var printed struct {
		Nodes []string
		Paths []struct{ From, To, Ports string }
	}
	err := json.Unmarshal([]byte(text.String()), &printed)
	if err != nil || len(printed.Paths) != 2 || !slices.Equal(printed.Nodes, []string{"dev/" + job.ID, "host"}) {
		t.Errorf("%v, in:\n%s", err, &text)
	}
}
