package follow

import (
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/nomad"
)

func declare(name, port string, checks ...string) nomad.DeclaredService {
	s := nomad.DeclaredService{Name: name, PortLabel: port, IDPrefix: "task-", HasShutdownDelay: true}
	for _, check := range checks {
		s.Checks = append(s.Checks, nomad.DeclaredCheck{Name: check, Interval: 5 * time.Second})
	}
	return s
}

func TestJudge(t *testing.T) {
	type results = []nomad.CheckResult
	passed := func(service, check string) nomad.CheckResult {
		return nomad.CheckResult{Service: service, Check: check, Status: nomad.CheckPassed}
	}
	failed := func(service, check string) nomad.CheckResult {
		return nomad.CheckResult{Service: service, Check: check, Status: "failure", StatusCode: 503}
	}
	declared := []nomad.DeclaredService{
		declare("api", "http", "up", "warm"), declare("api", "admin", "admin"), declare("metrics", "http"), declare("db-${NOMAD_META_role}", "sql", "up"),
	}
	ready := verdict{State: catalog.Ready}
	for name, c := range map[string]struct {
		service, port string
		results       results
		earlier, want verdict
	}{
		"no checks":                  {"metrics", "http", results{failed("api", "up")}, verdict{}, verdict{State: catalog.Unchecked}},
		"checks that are not set up": {"api", "http", nil, verdict{}, notReady(`check "warm" has not run yet`)},
		"one of two has passed":      {"api", "http", results{passed("api", "warm")}, verdict{}, notReady(`check "up" has not run yet`)},
		"both have passed":           {"api", "http", results{passed("api", "up"), passed("api", "warm"), failed("api", "admin")}, verdict{}, ready},
		"one fails":                  {"api", "http", results{failed("api", "up"), passed("api", "warm")}, ready, notReady(`check "up" fails with status 503`)},
		"the client has restarted":   {"api", "http", nil, ready, ready},
		"a name with a variable":     {"db-main", "sql", results{passed("db-main", "up"), failed("db-other", "up")}, verdict{}, ready},
		"a task's own variable":      {"db-main", "sql", results{passed("db-${NOMAD_META_role}", "up")}, verdict{}, ready},
		"a service that has gone":    {"old", "http", nil, ready, notReady("its allocation no longer has this service")},
	} {
		r := nomad.Registration{ID: "task-" + c.service + "-" + c.port, ServiceName: c.service}
		if got := judge(r, declared, c.results, c.earlier); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestNoPollBeforeAResultCanChange(t *testing.T) {
	declared := []nomad.DeclaredService{declare("api", "http", "up")}
	now := time.Unix(1000, 0)
	for _, c := range []struct {
		status nomad.CheckStatus
		age    int64
		want   time.Duration
	}{
		{nomad.CheckPassed, 2, 3 * time.Second},
		{nomad.CheckPassed, 6, 0},
		{nomad.CheckPassed, -3600, 5 * time.Second}, // The clock has been set back.
		{nomad.CheckPending, 0, 0},
	} {
		results := []nomad.CheckResult{{Service: "api", Check: "up", Status: c.status, Timestamp: now.Unix() - c.age}}
		if got := untilNextResult(declared, results, now); got != c.want {
			t.Errorf("%s, %d s ago: the pause is %v, want %v", c.status, c.age, got, c.want)
		}
	}
}
