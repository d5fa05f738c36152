package seams

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
)

var (
	// featureWords name the policy, cluster networks and the drop-in. They also match within an
	// identifier, as in readMesh, and in a comment or a string.
	featureWords = regexp.MustCompile(`(?i:polic(y|ies)|cluster|mesh|\bdrop[-_]?in\b)|[dD]ropIn(s?\b|[A-Z])`)
	// alwaysFeature matches what no exception covers, since it can only mean our own policy.
	alwaysFeature = regexp.MustCompile(`(?i)policy ?file|policy (apply|check|explain)|nomad_cni_policy`)
)

// exception is a text that has such a word for another reason, in the files whose paths begin so.
type exception struct{ path, text string }

var exceptions = []exception{
	// The tags of released formats cannot change.
	{"", `json:"(dropIn|clusters?)[,"]`},
	// firewalld has objects that it calls policies, and one of them is ours.
	{"host/firewalld/", `(?i)polic(y|ies)`},
	{"core/reconcile/", `"policy", firewalld\.PolicyName`},
	{"host/firewall/iptables/", `"POLICIES"`},
	// A chain's policy is its default verdict, in iptables and in nftables.
	{"host/firewall/iptables/", `(?i)policy`},
	{"host/trace/", `(?i)policy`},
	{"linux/nft/", `\.Policy\b|ChainPolicy|CHAIN_POLICY`},
	{"core/survey/", `\.(By)?Policy\b|the policy of`},
	{"host/hostnet/", `policy of FORWARD`},
	// Policy routing is the kernel's name for `ip rule`.
	{"linux/rtnl/", `policy rules`},
	// IPsec calls its rules policies.
	{"linux/xfrm/", `(?i)(xfrm_?(msg_get|user)?|IPsec )policy`},
	// The stock firewall plugin has this key.
	{"model/config/", `(?i)ingressPolicy`},
}

func TestLowerLayersNameNoFeature(t *testing.T) {
	used := map[exception]bool{}
	for _, layer := range []string{"core", "host", "linux", "model"} {
		for path, source := range sourcesIn(t, layer) {
			for i, line := range strings.Split(path+"\n"+source, "\n") { // line 0 is the file's name
				if namesFeature(path, line, used) {
					t.Errorf("internal/%s:%d names a feature: %s", path, i, strings.TrimSpace(line))
				}
			}
		}
	}
	for _, e := range exceptions {
		if !used[e] {
			t.Errorf("nothing needs the exception %q any more", e)
		}
	}
}

func TestFeatureWordsAreFound(t *testing.T) {
	for _, c := range []struct {
		path, line string
		want       bool
	}{
		{"core/attach/add.go", "// The policy judges it.", true},
		{"core/attach/add.go", "if h.readMeshes() {", true},
		{"host/ledger/store.go", `const dir = "cluster"`, true},
		{"model/plan/plan.go", "isDropIn bool", true},
		{"model/plan/plan.go", "// The drop-in's calls.", true},
		{"model/rules.go", "Cluster netip.Prefix `json:\"cluster,omitzero\"`", true},
		{"host/firewalld/sync.go", "// See policyFile.", true},
		{"model/rules.go", "Span netip.Prefix `json:\"cluster,omitzero\"`", false},
		{"host/firewall/guard.go", "// dropInvalid is a drop in the guard chain.", false},
	} {
		if got := namesFeature(c.path, c.line, map[exception]bool{}); got != c.want {
			t.Errorf("%s in %s: got %t", c.line, c.path, got)
		}
	}
}

// namesFeature reports whether a line does. It notes in used the exceptions that apply.
func namesFeature(path, line string, used map[exception]bool) bool {
	if !featureWords.MatchString(line) {
		return false
	}
	if alwaysFeature.MatchString(line) {
		return true
	}
	for _, e := range exceptions {
		text := regexp.MustCompile(e.text)
		if strings.HasPrefix(path, e.path) && text.MatchString(line) {
			used[e] = true
			line = text.ReplaceAllString(line, "")
		}
	}
	return featureWords.MatchString(line)
}

// sourcesIn returns the Go files in a folder of internal/ that are no tests, by their paths.
func sourcesIn(t *testing.T, layer string) map[string]string {
	t.Helper()
	root := os.DirFS("../../internal")
	sources := map[string]string{}
	err := fs.WalkDir(root, layer, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		text, err := fs.ReadFile(root, path)
		sources[path] = string(text)
		return err
	})
	if err != nil || len(sources) == 0 {
		t.Fatalf("cannot read the sources in internal/%s: %v", layer, err)
	}
	return sources
}
