package spec_test

import (
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

func TestAnAuditedRuleNeitherOpensNorCloses(t *testing.T) {
	p := parse(t, `{"version": 1, "isolateNamespaces": true, "rules": [
		{"mode": "enforce", "select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod", "job": "api"}]}]},
		{"mode": "audit", "select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod", "job": "web"}]}]},
		{"mode": "audit", "select": {"namespace": "prod", "job": "web"}, "ingress": [{"from": [{"namespace": "ops"}]}]}]}`)
	for path, want := range map[string]struct{ passes, inTrial bool }{
		"prod/api prod/db":  {true, true},
		"prod/web prod/db":  {false, true},
		"ops/cron prod/web": {false, true},
		"prod/api prod/web": {true, false},
	} {
		ends := jobs(strings.Fields(path)...)
		allows := func(p *spec.Policy) bool {
			from := p.Party(spec.Endpoint{Kind: spec.Container, Job: ends[0]})
			to := p.Party(spec.Endpoint{Kind: spec.Container, Job: ends[1]})
			return spec.Judge(from, to, spec.PortOf(spec.TCP, 80)).Allowed()
		}
		if allows(p) != want.passes || allows(p.Trial()) != want.inTrial {
			t.Errorf("%s: passes is %t, and in the trial %t", path, allows(p), allows(p.Trial()))
		}
	}
}

func TestARulesMode(t *testing.T) {
	_, err := spec.Parse(`{"version": 1, "rules": [{"mode": "adit", "select": {"namespace": "*"}}]}`)
	if err == nil || !strings.Contains(err.Error(), `did you mean "audit"?`) {
		t.Errorf("a misspelt mode gives %v", err)
	}
	const text = `{"version": 1, "mode": "audit", "rules": [{"mode": "enforce", "select": {"namespace": "*"}, "egress": []}]}`
	if warnings := parse(t, text).Warnings(text); len(warnings) != 1 || !strings.Contains(warnings[0].Message, "drops nothing") {
		t.Errorf("an enforced rule in an audited file gives %v", warnings)
	}
}
