//! QP states. The table follows Linux's `qp_state_table`, `modify_dci_qp_is_ok` and `mlx5_ib_modify_dct`.

use rustix::io::Errno;

use super::commands::{Command, Reply, Response};
use super::counters::Counter;
use super::device::{Address, PORT};
use super::qp::{Kind, Qp, mtu_bytes, state_name};
use super::query::MAX_READS;
use super::rules::{Breach, Refusal, breach, require};
use super::{Card, QpId};
use crate::abi::*;

/// Defines the names of the mask's bits, and the copying of the fields that they select.
macro_rules! attributes {
    ($($bit:ident $($field:ident)?,)*) => {
        fn names(mask: u32) -> String {
            let known = [$(($bit, stringify!($bit))),*].into_iter().filter(|(bit, _)| mask & bit != 0);
            let names: Vec<_> = known.map(|(_, name)| name).collect();
            format!("{mask:#x} ({})", names.join(" | "))
        }

        fn apply(from: &ib_uverbs_modify_qp, to: &mut ib_uverbs_modify_qp) {
            $($(if from.attr_mask & $bit != 0 {
                to.$field = from.$field;
            })?)*
        }
    };
}

attributes! {
    IBV_QP_STATE, IBV_QP_CUR_STATE, IBV_QP_ALT_PATH, IBV_QP_PATH_MIG_STATE, IBV_QP_CAP,
    IBV_QP_ACCESS_FLAGS qp_access_flags, IBV_QP_PKEY_INDEX pkey_index, IBV_QP_PORT port_num, IBV_QP_QKEY qkey,
    IBV_QP_AV dest, IBV_QP_PATH_MTU path_mtu, IBV_QP_TIMEOUT timeout, IBV_QP_RETRY_CNT retry_cnt,
    IBV_QP_RNR_RETRY rnr_retry, IBV_QP_RQ_PSN rq_psn, IBV_QP_SQ_PSN sq_psn, IBV_QP_DEST_QPN dest_qp_num,
    IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic,
    IBV_QP_MIN_RNR_TIMER min_rnr_timer,
}

/// The required and the optional bits of a transition, besides `IBV_QP_STATE`.
fn masks(kind: Kind, from: ibv_qp_state, to: ibv_qp_state) -> Option<(u32, u32)> {
    const PLACE: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    const PATH: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
    const PEER: u32 = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
    const SENDING: u32 = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    const RC_LIVE: u32 = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE;
    const UD_LIVE: u32 = IBV_QP_CUR_STATE | IBV_QP_QKEY;
    Some(match (kind, from, to) {
        (Kind::Rc | Kind::Dct, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE | IBV_QP_ACCESS_FLAGS, 0),
        (Kind::Dct, IBV_QPS_INIT, IBV_QPS_RTR) => (PATH, 0),
        (Kind::Dct, ..) | (_, IBV_QPS_RESET, IBV_QPS_ERR) => return None,
        (_, _, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        (Kind::Rc, IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE | IBV_QP_ACCESS_FLAGS),
        (Kind::Rc, IBV_QPS_INIT, IBV_QPS_RTR) => (PATH | PEER, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX),
        (Kind::Rc, IBV_QPS_RTR, IBV_QPS_RTS) => (SENDING, RC_LIVE),
        (Kind::Rc, IBV_QPS_RTS, IBV_QPS_RTS) => (0, RC_LIVE),
        (Kind::Ud, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE | IBV_QP_QKEY, 0),
        (Kind::Ud, IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE | IBV_QP_QKEY),
        (Kind::Ud, IBV_QPS_INIT, IBV_QPS_RTR) => (0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
        (Kind::Ud, IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN, UD_LIVE),
        (Kind::Ud, IBV_QPS_RTS | IBV_QPS_SQE, IBV_QPS_RTS) => (0, UD_LIVE),
        (Kind::Dci, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE, 0),
        (Kind::Dci, IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE),
        (Kind::Dci, IBV_QPS_INIT, IBV_QPS_RTR) => (IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV),
        (Kind::Dci, IBV_QPS_RTR, IBV_QPS_RTS) => (SENDING, IBV_QP_MIN_RNR_TIMER),
        (Kind::Dci, IBV_QPS_RTS, IBV_QPS_RTS) => (0, IBV_QP_MIN_RNR_TIMER),
        _ => return None,
    })
}

fn check_mask(qp: &Qp, to: ibv_qp_state, mask: u32) -> Result<(), Breach> {
    let change = format!("{} to {}", state_name(qp.state), state_name(to));
    let (mut required, optional) =
        masks(qp.kind, qp.state, to).ok_or_else(|| breach!(Transition, "it cannot go from {change}"))?;
    if matches!(qp.kind, Kind::Dci | Kind::Dct) {
        required |= IBV_QP_STATE;
    }
    let (missing, extra) = (required & !mask, mask & !(required | optional | IBV_QP_STATE));
    require!(missing == 0, AttributeMask, "{change} needs {}", names(missing));
    require!(extra == 0, AttributeMask, "{change} does not take {}", names(extra));
    Ok(())
}

/// The kernel cuts most of these to the width of their field, and says nothing.
fn check_values(request: &ib_uverbs_modify_qp, port_mtu: u64) -> Result<(), Breach> {
    let ranges = [
        (IBV_QP_PORT, request.port_num, PORT..=PORT),
        (IBV_QP_PKEY_INDEX, request.pkey_index.try_into().unwrap_or(u8::MAX), 0..=0),
        (IBV_QP_AV, request.dest.port_num, PORT..=PORT),
        (IBV_QP_AV, request.dest.sl, 0..=15),
        (IBV_QP_PATH_MTU, request.path_mtu, 1..=5),
        (IBV_QP_TIMEOUT, request.timeout, 0..=31),
        (IBV_QP_MIN_RNR_TIMER, request.min_rnr_timer, 0..=31),
        (IBV_QP_RETRY_CNT, request.retry_cnt, 0..=7),
        (IBV_QP_RNR_RETRY, request.rnr_retry, 0..=7),
        (IBV_QP_MAX_QP_RD_ATOMIC, request.max_rd_atomic, 0..=MAX_READS),
        (IBV_QP_MAX_DEST_RD_ATOMIC, request.max_dest_rd_atomic, 0..=MAX_READS),
    ];
    for (bit, value, range) in ranges.into_iter().filter(|(bit, ..)| request.attr_mask & bit != 0) {
        require!(range.contains(&value), AttributeValue, "{} has {value}, outside {range:?}", names(bit));
    }
    if request.attr_mask & IBV_QP_PATH_MTU != 0 {
        let mtu = mtu_bytes(request.path_mtu);
        require!(mtu <= port_mtu, Mtu, "the path MTU is {mtu}, and the port's only {port_mtu}");
    }
    Ok(())
}

impl Card {
    pub(super) fn modify_qp(&mut self, command: &Command) -> Reply {
        let request = command.core::<ib_uverbs_modify_qp>();
        let id = self.own_qp(command.context, request.qp_handle)?;
        self.modify(id, &request)?;
        let core = ib_uverbs_ex_modify_qp_resp { comp_mask: 0, response_length: 0 };
        let response_length = size_of::<mlx5_ib_modify_qp_resp>() as u32;
        Ok(Response::new(&core).and(&mlx5_ib_modify_qp_resp { response_length, dctn: id.1, ..Default::default() }))
    }

    pub(super) fn modify(&mut self, id: QpId, request: &ib_uverbs_modify_qp) -> Result<(), Refusal> {
        match self.change_state(id, request) {
            Err(Refusal::Broke(Breach { rule, detail })) => {
                Err(Breach { rule, detail: format!("{}: {detail}", self.qps[&id]) }.into())
            }
            result => result,
        }
    }

    fn change_state(&mut self, id: QpId, request: &ib_uverbs_modify_qp) -> Result<(), Refusal> {
        let (qp, mask) = (&self.qps[&id], request.attr_mask);
        let to = if mask & IBV_QP_STATE != 0 { request.qp_state.into() } else { qp.state };
        if to == IBV_QPS_SQD || mask & (IBV_QP_ALT_PATH | IBV_QP_RATE_LIMIT) != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        check_mask(qp, to, mask)?;
        check_values(request, self.devices[id.0].spec.mtu)?;
        // No attribute of the device gives this limit, so a program that exceeds it has broken no rule.
        let reads = if mask & IBV_QP_MAX_QP_RD_ATOMIC != 0 { request.max_rd_atomic } else { 0 };
        if qp.kind == Kind::Dci && reads > self.devices[id.0].spec.dc_reads {
            return Err(Errno::INVAL.into());
        }
        let rights = if mask & IBV_QP_ACCESS_FLAGS != 0 { request.qp_access_flags } else { 0 };
        if rights & IBV_ACCESS_REMOTE_ATOMIC != 0 && !self.devices[id.0].spec.atomics {
            return Err(Errno::OPNOTSUPP.into());
        }
        if mask & IBV_QP_AV != 0 {
            let address = Address::of_qp(&request.dest);
            if qp.kind == Kind::Rc {
                self.qp_mut(id).route = Some(self.resolve(id.0, &address)?);
            } else {
                self.source_gid(id.0, &address)?;
            }
        }
        apply(request, &mut self.qp_mut(id).attributes);
        match to {
            IBV_QPS_RESET => {
                self.check_all_rung(id);
                self.count(self.qps[&id].context, Counter::QpResets, 1);
                self.reset(id);
            }
            IBV_QPS_ERR => self.enter_error(id),
            _ => self.qp_mut(id).state = to,
        }
        Ok(())
    }

    /// Drops all work without a completion.
    pub(super) fn reset(&mut self, id: QpId) {
        self.abort_transfer(id);
        self.active.remove(&id);
        let qp = self.qp_mut(id);
        (qp.state, qp.route, qp.attributes, qp.send) = (IBV_QPS_RESET, None, Default::default(), Default::default());
        qp.receive.reset();
        let (context, claims) = (qp.context, std::mem::take(&mut qp.claims));
        if let Some(srq) = qp.srq.and_then(|srq| self.srqs.get_mut(&srq)) {
            claims.values().for_each(|receive| srq.release(receive));
            self.count(context, Counter::SrqSlotsLost, claims.len() as i64);
        }
    }

    pub(super) fn enter_error(&mut self, id: QpId) {
        let qp = self.qp_mut(id);
        if std::mem::replace(&mut qp.state, IBV_QPS_ERR) == IBV_QPS_ERR {
            return;
        }
        let (context, name, shares) = (qp.context, qp.init.user_handle, qp.srq.is_some() && qp.kind != Kind::Dci);
        self.abort_transfer(id);
        self.flush_receives(id);
        self.active.insert(id);
        if shares {
            self.raise(context, name, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }
}
