package config

import (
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
		if strings.Count(";"+string(a), ";"+key+"=") > 1 {
			return key
		}
	}
	return ""
}

// Job returns Nomad's labels, or none if a job may have forged one.
func (a Args) Job() model.Job {
	if a.RepeatedIdentity() != "" {
		return model.Job{}
	}
	return model.Job{
		Namespace: a.Get("NOMAD_NAMESPACE"),
		ID:        a.Get("NOMAD_JOB_ID"),
		Group:     a.Get("NOMAD_GROUP_NAME"),
		Alloc:     a.Get("NOMAD_ALLOC_ID"),
	}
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
