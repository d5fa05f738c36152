package doctor

// checkBuiltin names the keys for which entries go to their stock plugins after all.
func (x *exam) checkBuiltin(n network) {
	for i := range n.cfg.Delegates {
		d := &n.cfg.Delegates[i]
		if field := n.Unimplemented(d); field != "" {
			x.reportIn(n.file, n.locate(field), Finding{Severity: Warning, Code: NotBuiltin,
				Cause: field + ": the builtin driver does not implement this, so the entry goes to the stock " + d.Type + " plugin",
				Fix:   "remove the key if you can do without it, and otherwise keep that plugin installed"})
		}
	}
}
