package config

import (
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// Args is the text of CNI_ARGS: KEY=value pairs, separated by semicolons.
type Args string

// Get returns the value of key, or "".
func (a Args) Get(key string) string {
	for pair := range strings.SplitSeq(string(a), ";") {
		if value, ok := strings.CutPrefix(pair, key+"="); ok {
			return value
		}
	}
	return ""
}

// RepeatedIdentity returns a key of a job's identity that CNI_ARGS has more than once, or "".
// Nomad fills in a job's own arguments after it has checked them for semicolons, and sends all of
// them in no fixed order. So either value may be the job's own choice.
func (a Args) RepeatedIdentity() string {
	for _, key := range [...]string{"NOMAD_NAMESPACE", "NOMAD_JOB_ID", "NOMAD_GROUP_NAME"} {
		if a.repeats(key) {
			return key
		}
	}
	return ""
}

func (a Args) repeats(key string) bool { return strings.Count(";"+string(a), ";"+key+"=") > 1 }

// Job returns Nomad's labels, without any that is given twice and so may be forged.
func (a Args) Job() model.Job {
	label := func(key string) string {
		if a.repeats(key) {
			return ""
		}
		return a.Get(key)
	}
	return model.Job{
		Namespace: label("NOMAD_NAMESPACE"),
		ID:        label("NOMAD_JOB_ID"),
		Group:     label("NOMAD_GROUP_NAME"),
		Alloc:     label("NOMAD_ALLOC_ID"),
	}
}

// Naming returns the arguments with a job's labels in place of their own. Like Nomad, it leaves out
// a label that has a semicolon.
func (a Args) Naming(job model.Job) Args {
	labels := map[string]string{
		"IgnoreUnknown":    "true",
		"NOMAD_NAMESPACE":  job.Namespace,
		"NOMAD_JOB_ID":     job.ID,
		"NOMAD_GROUP_NAME": job.Group,
		"NOMAD_ALLOC_ID":   job.Alloc,
	}
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if value := labels[key]; value != "" && !strings.Contains(value, ";") {
			pairs = append(pairs, key+"="+value)
		}
	}
	for pair := range strings.SplitSeq(string(a), ";") {
		key, _, _ := strings.Cut(pair, "=")
		if _, isLabel := labels[key]; !isLabel && pair != "" {
			pairs = append(pairs, pair)
		}
	}
	return Args(strings.Join(pairs, ";"))
}

// For returns the arguments to give a plugin, without the keys in omit. stock says whether it is a
// stock plugin.
//
// The CNI library rejects all arguments if one key is unknown, so IgnoreUnknown is always set. It
// also rejects them if one pair has no "=" or two, as a job named a=b causes. Stock plugins have no
// use for a pair with two. Other plugins may, so they lose it only if it is one of Nomad's labels.
func (a Args) For(stock bool, omit ...string) string {
	var pairs []string
	for pair := range strings.SplitSeq(string(a), ";") {
		key, value, hasValue := strings.Cut(pair, "=")
		if !hasValue || key == "" {
			continue
		}
		if key == "IgnoreUnknown" || slices.Contains(omit, key) {
			continue
		}
		dispensable := stock || strings.HasPrefix(key, "NOMAD_")
		if dispensable && strings.Contains(value, "=") {
			continue
		}
		pairs = append(pairs, pair)
	}
	if len(pairs) == 0 {
		return ""
	}
	return "IgnoreUnknown=true;" + strings.Join(pairs, ";")
}
